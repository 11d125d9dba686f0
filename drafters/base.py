"""The interface of a draft source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from drafters.verify import Sampler
from quant.transfers import Download


class Pick(NamedTuple):
    """Samples a row's drafted tokens with the noise that the target will use from `step` on.

    Tokens sampled any other way are seldom accepted.
    """

    sampler: Sampler
    row: int
    step: int
    temperature: float

    def __call__(self, slot: int, logits: torch.Tensor) -> int:
        """One token, from `logits` `[vocabulary]`. It waits for a GPU, and `Noise` does not."""
        noise = self.sampler.noise([self.row], [self.step + slot]).to(logits.device)
        return int(Noise(noise[None], self.temperature).choose(logits[None, None], None, 0))


class Request(NamedTuple):
    """A request to draft for one row of the batch.

    Attributes:
        context: the row's prompt and output, without padding. Between rounds it only grows.
        limit: the most tokens that may be drafted, at least 1.
        pick: how to sample, or None to draft greedily. That is the same for all the rows.
    """

    context: Sequence[int]
    limit: int
    pick: Pick | None


class Noise(NamedTuple):
    """The `Pick`s of several requests together. `draws` is `[requests, slots, vocabulary]`."""

    draws: torch.Tensor
    temperature: float

    @classmethod
    def of(cls, requests: Sequence[Request], slots: int, device: torch.device) -> "Noise | None":
        """None if they are greedy. Slots past a request's limit repeat its last noise."""
        if not (picks := [(r.pick, r.limit) for r in requests if r.pick]):
            return None
        rows = [pick.row for pick, _ in picks for _ in range(slots)]
        steps = [pick.step + min(slot, limit - 1) for pick, limit in picks for slot in range(slots)]
        draws = picks[0][0].sampler.noise(rows, steps).to(device)
        return cls(draws.unflatten(0, (-1, slots)), picks[0][0].temperature)

    def choose(self, logits: torch.Tensor, ids: torch.Tensor | None, first: int) -> torch.Tensor:
        """Samples columns `[requests, n]` for the slots from `first` on.

        `logits` and their token `ids` are `[requests, n, columns]`. None is the whole vocabulary.
        """
        draws = self.draws[:, first : first + logits.shape[1]]
        draws = draws if ids is None else draws.gather(2, ids)
        return logits.float().sub(draws.log(), alpha=self.temperature).argmax(2)


class Draft(NamedTuple):
    """`confidences` estimates each token's acceptance rate, given that the earlier ones pass.

    The controller calibrates them, so only their order has to be right.
    """

    tokens: Sequence[int]
    confidences: Sequence[float]


class DeviceDrafts(Mapping[int, Draft]):
    """Drafts that are still on a device. A host may verify them there, and `read` them afterwards.

    Looking one up reads them all, which waits for the device.

    Attributes:
        lengths: the tokens in each row's draft, in the order of the tensors' rows.
        tokens, confidences: `[rows, slots]`.
    """

    def __init__(
        self, limits: Mapping[int, int], tokens: torch.Tensor, confidences: torch.Tensor
    ) -> None:
        self.tokens, self.confidences = tokens, confidences
        self.lengths = {row: min(limit, tokens.shape[1]) for row, limit in limits.items()}
        self._drafts: dict[int, Draft] | None = None
        self._download: Download | None = None

    def futures(self) -> dict[int, range]:
        """Stand-ins for each row's tokens: `-1 - k` means `tokens.flatten()[k]`."""
        firsts = range(-1, -1 - self.tokens.numel(), -self.tokens.shape[1])
        pairs = zip(self.lengths.items(), firsts, strict=True)
        return {row: range(first, first - length, -1) for (row, length), first in pairs}

    def prefetch(self) -> None:
        """Starts the copy to the host, so that a late `read` need not wait for later work."""
        self._download = Download(self._packed())

    def read(self, *others: torch.Tensor) -> list[int]:
        """Brings the drafts to the host. The integers `others` `[any]` come in the same copy."""
        early = None if others else self._download
        packed = early.tensor() if early else self._packed(*others).cpu()
        both, rest = packed.tensor_split([2 * self.tokens.numel()])
        tokens, bits = both.view(2, *self.tokens.shape)
        rows = zip(
            self.lengths.items(), tokens.tolist(), bits.view(torch.float32).tolist(), strict=True
        )
        self._drafts = {row: Draft(own[:n], chances[:n]) for (row, n), own, chances in rows}
        return rest.tolist()

    def _packed(self, *others: torch.Tensor) -> torch.Tensor:
        bits = self.confidences.float().contiguous().view(torch.int32)
        return torch.cat([part.to(bits).flatten() for part in (self.tokens, bits, *others)])

    def __getitem__(self, row: int) -> Draft:
        if self._drafts is None:
            self.read()
        return (self._drafts or {})[row]

    def __contains__(self, row: object) -> bool:
        return row in self.lengths

    def __iter__(self) -> Iterator[int]:
        return iter(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)


class Drafter(Protocol):
    """A draft source's state for one batch. Its drafts never change the model's output."""

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        """Drafts for any subset of these rows. The controller may skip rounds and rows.

        A drafter that runs on a GPU returns `DeviceDrafts`, so that nothing waits for it.
        """

    def forget(self, row: int) -> None:
        """Drops the state of a finished sequence, so that its row can be reused."""


@runtime_checkable
class Reader(Protocol):
    """A drafter that also reads the aux hidden states of the target's layers `layer_ids`."""

    layer_ids: tuple[int, ...]

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Takes `[tokens, aux_layers, hidden]` of the row's committed tokens from `start` on."""


# Makes a new drafter for each batch.
Source = Callable[[], Drafter]
