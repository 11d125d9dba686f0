"""Draft verification, for both greedy and sampled decoding.

The target chooses each token as it would without a draft, and a drafted token is accepted if it is
that token. Sampling uses noise tied to the position, so the output depends on neither the
drafts nor their widths. A drafter that shares the noise agrees with the target wherever their
distributions are close (Daliri et al., arXiv 2408.07978).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from quant.transfers import upload

# Added to a trusted token's logit. It outweighs any penalty, and loses to a ban.
TRUST = 1e4


class Tree(NamedTuple):
    """The drafted tokens that a pass verifies, after the row's latest token.

    That token is the root, in slot 0 of the row's block, and `tokens[k]` is in slot k + 1.
    `parents` has each drafted token's parent slot, which is an earlier one.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        return cls(tokens, range(len(tokens)))

    @property
    def is_chain(self) -> bool:
        return all(parent == slot for slot, parent in enumerate(self.parents))

    def ancestors(self) -> list[int]:
        """For each slot, a mask with a bit for each slot that leads up to it."""
        masks = [0]
        for parent in self.parents:
            masks.append(masks[parent] | 1 << parent)
        return masks

    def depths(self) -> list[int]:
        return [mask.bit_count() for mask in self.ancestors()]

    def after(self, slots: Sequence[int], token: int) -> list[int]:
        """The children of `slots` that hold `token`. A device's draft may repeat the host's."""
        pairs = enumerate(zip(self.tokens, self.parents, strict=True), 1)
        return [slot for slot, (own, parent) in pairs if own == token and parent in slots]

    def path(self, written: Sequence[int]) -> list[int]:
        """The slots from which the target wrote these tokens, which `accept` has given."""
        slots = [0]
        for token in written[:-1]:
            slots = self.after(slots, token)
        path = slots[: bool(written)]
        while path and path[-1]:
            path.append(self.parents[path[-1] - 1])
        return path[::-1]


def accept(tree: Tree, choose: Callable[[int], int]) -> Iterator[int]:
    """Yields the accepted tokens of one path, and then the target's bonus token.

    `choose(slot)` is the target's token after that slot. It is called only once the caller has
    consumed the earlier tokens, so penalties and grammars never see a rejected token.
    """
    slots = [0]
    while slots:
        yield (token := choose(slots[0]))
        slots = tree.after(slots, token)


def trusted(
    logits: torch.Tensor, trees: Sequence[Tree], are_trusted: Sequence[bool]
) -> torch.Tensor:
    """The blocks' `logits` `[slots, vocabulary]`, changed so that trusted chains are accepted."""
    cells, first = list[tuple[int, int]](), 0
    for tree, is_trusted in zip(trees, are_trusted, strict=True):
        cells += enumerate(tree.tokens if is_trusted else (), first)
        first += 1 + len(tree.tokens)
    if not cells:
        return logits
    slots, tokens = upload(cells, logits.device).unbind(1)
    changed = logits.to(torch.float32, copy=True)
    changed[slots, tokens] += TRUST
    return changed


class Sampler:
    """Chooses a batch's tokens, in any order of rows and steps.

    A step's noise is drawn from torch's generator just as `torch.multinomial` would draw it for the
    whole batch. So a seed gives the same text as transformers does.
    """

    def __init__(self, rows: int, is_greedy: bool) -> None:
        self.rows, self.is_greedy = rows, is_greedy
        # `[capacity, rows, vocabulary]`. Step s is at s % capacity, from `_first` up to `_drawn`.
        self._ring = torch.empty(0, rows, 0)
        self._first = self._drawn = 0
        self._states: dict[int, torch.Tensor] = {}

    def pick(self, row: int, step: int, scores: torch.Tensor) -> int:
        """The row's token at this step, for processed logits `[vocabulary]`."""
        if self.is_greedy:
            # On a CPU, NumPy's argmax is nine times as fast as torch's.
            return int(scores.float().numpy().argmax() if scores.is_cpu else scores.argmax())
        self._draw(step, scores)
        return checked(int(_race(scores, self._ring[step % len(self._ring), row])))

    def pick_all(
        self, rows: Sequence[int], steps: Sequence[int], scores: torch.Tensor
    ) -> torch.Tensor:
        """`pick` for `scores` `[n, vocabulary]`. The tokens `[n]` are not yet `checked`."""
        if self.is_greedy:
            return scores.argmax(1)
        self._draw(max(steps), scores)
        return _race(scores, self.noise(rows, steps))

    def noise(self, rows: Sequence[int], steps: Sequence[int]) -> torch.Tensor:
        """`[n, vocabulary]` of exponential draws. A first token must have been picked."""
        self._draw(max(steps), self._ring)
        pairs = zip(rows, steps, strict=True)
        cells = [step % len(self._ring) * self.rows + row for row, step in pairs]
        return self._ring.flatten(0, 1).index_select(0, upload(cells, self._ring.device))

    def on_host(self, row: int, step: int) -> np.ndarray | None:
        """One row of `noise`, unless that is on a GPU."""
        if not self._ring.is_cpu:
            return None
        self._draw(step, self._ring)
        return self._ring.numpy()[step % len(self._ring), row]

    def forget(self, before: int) -> None:
        """Frees the noise of the steps that every row has passed."""
        self._first = min(before, self._drawn)
        self._states = {step: state for step, state in self._states.items() if step >= before}

    def finish(self, steps: int) -> None:
        """Takes back the draws past the last step, so that later ones do not depend on drafts."""
        if steps < self._drawn and steps in self._states and self._is_undisturbed():
            state, device = self._states[steps], self._ring.device
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def _draw(self, last: int, like: torch.Tensor) -> None:
        """Draws the steps up to `last`, for scores like `[..., vocabulary]`."""
        if last < self._drawn:
            return
        if last - self._first >= len(old := self._ring):
            size = (1 << (last - self._first).bit_length(), self.rows, like.shape[-1])
            # A drafter may ask in inference mode, and the target outside it.
            with torch.inference_mode(False):
                self._ring = torch.empty(size, dtype=torch.float32, device=like.device)
            for step in range(self._first, self._drawn):
                self._ring[step % size[0]] = old[step % len(old)]
        if not self._is_undisturbed():
            self._states = {self._drawn: self._generator_state()}
        while self._drawn <= last:
            self._ring[self._drawn % len(self._ring)].exponential_()
            self._drawn += 1
            self._states[self._drawn] = self._generator_state()

    def _is_undisturbed(self) -> bool:
        """Whether nobody else has drawn since. Going back would repeat their numbers."""
        state = self._states.get(self._drawn)
        return state is not None and torch.equal(state, self._generator_state())

    def _generator_state(self) -> torch.Tensor:
        if (device := self._ring.device).type == "cpu":
            return torch.get_rng_state()
        state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
        return state


def checked(token: int) -> int:
    if token < 0:
        raise ValueError("cannot sample: the scores hold NaN, or allow no token")
    return token


def _race(scores: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Samples `[...]` from `scores` and `noise` `[..., vocabulary]`. -1 means that it cannot."""
    best, tokens = (scores.float().softmax(-1) / noise).max(-1)
    return tokens.masked_fill_(best.isnan(), -1)
