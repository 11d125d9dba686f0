"""Draft verification, for both greedy and sampled decoding.

The target chooses each token as it would without a draft, and a drafted token is accepted if it is
that token. Sampling uses noise tied to the position, so the output depends on neither the
drafts nor their widths. A drafter that shares the noise agrees with the target wherever their
distributions are close (Daliri et al., arXiv 2408.07978).
"""

from collections.abc import Callable, Iterator, Sequence

import torch


def accept(draft: Sequence[int], choose: Callable[[int], int]) -> Iterator[int]:
    """Yields the draft's accepted tokens, and then the target's bonus token.

    `choose(slot)` is the target's token after `draft[:slot]`. It is called only once the caller has
    consumed the earlier tokens, so penalties and grammars never see a rejected token.
    """
    for slot, drafted in enumerate(draft):
        yield (token := choose(slot))
        if token != drafted:
            return
    yield choose(len(draft))


class Sampler:
    """Chooses a batch's tokens, in any order of rows and steps.

    A step's noise is drawn from torch's generator just as `torch.multinomial` would draw it for the
    whole batch. So a seed gives the same text as transformers does.
    """

    def __init__(self, rows: int, is_greedy: bool) -> None:
        self.rows, self.is_greedy = rows, is_greedy
        self._noise: dict[int, torch.Tensor] = {}
        self._drawn = 0

    def pick(self, row: int, step: int, scores: torch.Tensor) -> int:
        """The row's token at this step, for processed logits `[vocabulary]`."""
        if self.is_greedy:
            # On a CPU, NumPy's argmax is nine times as fast as torch's.
            return int(scores.float().numpy().argmax() if scores.is_cpu else scores.argmax())
        while self._drawn <= step:
            noise = scores.new_empty(self.rows, len(scores), dtype=torch.float32)
            self._noise[self._drawn] = noise.exponential_()
            self._drawn += 1
        best, token = (scores.float().softmax(-1) / self._noise[step][row]).max(-1)
        if best.isnan():
            raise ValueError("cannot sample: the scores hold NaN, or allow no token")
        return int(token)

    def forget(self, before: int) -> None:
        """Frees the noise of the steps that every row has passed."""
        self._noise = {step: noise for step, noise in self._noise.items() if step >= before}
