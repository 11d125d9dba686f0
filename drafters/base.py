"""The interface of a draft source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from drafters.verify import Sampler, Tree
from quant.transfers import Download

# The tokens that may come next, each with the source's estimate of its probability.
Children = Sequence[tuple[int, float]]
# A slot's guesses are this much less sure after another path than the one they were made for.
OFF_PATH = 0.4
# How many tokens a network offers for a slot.
RANKS = 4
# In `Reader.layer_ids`, and then alone: the hidden state after the model's final norm.
FINAL = -1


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

    def draws(self, slot: int) -> np.ndarray | None:
        """The slot's exponential noise `[vocabulary]`, if it can be read without waiting."""
        return self.sampler.on_host(self.row, self.step + slot)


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

    def from_slot(self, slot: int) -> "Request":
        """With the noise of the tokens from this slot on."""
        return self._replace(pick=self.pick and self.pick._replace(step=self.pick.step + slot))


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
        """Samples columns `[requests, n]`. The arguments are as in `perturb`."""
        return self.perturb(logits, ids, first).argmax(2)

    def perturb(self, logits: torch.Tensor, ids: torch.Tensor | None, first: int) -> torch.Tensor:
        """The scores whose largest is sampled, for the slots from `first` on.

        `logits` and their token `ids` are `[requests, n, columns]`. None is the whole vocabulary.
        """
        draws = self.draws[:, first : first + logits.shape[1]]
        draws = draws if ids is None else draws.gather(2, ids)
        return logits.float().sub(draws.log(), alpha=self.temperature)


class Proposal(Protocol):
    """What a source offers for one row in one round. The controller grows a tree from it."""

    def children(self, path: tuple[int, ...]) -> Children:
        """What may follow these drafted tokens, which other sources may have offered.

        The controller calibrates the probabilities, so only their order has to be right.
        """


class Draft(NamedTuple):
    """A `Proposal` of one chain.

    Attributes:
        confidences: each token's probability, given that the earlier ones pass.
        runners_up: each slot's next best tokens. With them, a slot is offered after any path.
    """

    tokens: Sequence[int]
    confidences: Sequence[float]
    runners_up: Sequence[Children] = ()

    def children(self, path: tuple[int, ...]) -> Children:
        if (slot := len(path)) >= len(self.tokens):
            return ()
        is_own, best = (
            path == tuple(self.tokens[:slot]),
            (self.tokens[slot], self.confidences[slot]),
        )
        if not self.runners_up:
            return [best] * is_own
        offered = [best, *self.runners_up[slot]]
        return offered if is_own else [(token, OFF_PATH * chance) for token, chance in offered]

    @classmethod
    def of_ranks(
        cls, tokens: Sequence[Sequence[int]], chances: Sequence[Sequence[float]]
    ) -> "Draft":
        """From each slot's tokens and their probabilities. The chain takes each slot's first."""
        slots = [list(zip(*slot, strict=True)) for slot in zip(tokens, chances, strict=True)]
        others = [slot[1:] for slot in slots if len(slot) > 1]
        return cls([own[0] for own in tokens], [own[0] for own in chances], others or ())


class DeviceDrafts(Mapping[int, Draft]):
    """Drafts that are still on a device. A host may verify them there, and `read` them afterwards.

    Looking one up reads them all, which waits for the device.

    Args:
        tokens, confidences: `[rows, slots]`, or `[rows, slots, ranks]` with runners-up.

    Attributes:
        lengths: the slots in each row's draft, in the order of the tensors' rows.
        ranked: the tokens, as `[rows, slots, ranks]`.
    """

    def __init__(
        self, limits: Mapping[int, int], tokens: torch.Tensor, confidences: torch.Tensor
    ) -> None:
        self.ranked, self._confidences = torch.atleast_3d(tokens, confidences)
        self.lengths = {row: min(limit, tokens.shape[1]) for row, limit in limits.items()}
        self._drafts: dict[int, Draft] | None = None
        self._download: Download | None = None
        self._flat: list[int] = []

    @property
    def tokens(self) -> torch.Tensor:
        """`[rows, slots]`, without the runners-up."""
        return self.ranked[..., 0]

    def futures(self) -> dict[int, list[list[int]]]:
        """Stand-ins for each row's tokens, by slot: `-1 - k` means `ranked.flatten()[k]`."""
        cells = (~np.arange(self.ranked.numel())).reshape(self.ranked.shape).tolist()
        return {row: own[:n] for (row, n), own in zip(self.lengths.items(), cells, strict=True)}

    def resolved(self, tree: Tree) -> Tree:
        """After `read`, the tree with the tokens that its futures stand for."""
        return tree._replace(tokens=[self._flat[~t] if t < 0 else t for t in tree.tokens])

    def prefetch(self) -> None:
        """Starts the copy to the host, so that a late `read` need not wait for later work."""
        self._download = Download(self._packed())

    def read(self, *others: torch.Tensor) -> list[int]:
        """Brings the drafts to the host. The integers `others` `[any]` come in the same copy."""
        early = None if others else self._download
        packed = early.tensor() if early else self._packed(*others).cpu()
        both, rest = packed.tensor_split([2 * self.ranked.numel()])
        tokens, bits = both.view(2, *self.ranked.shape)
        rows = zip(
            self.lengths.items(), tokens.tolist(), bits.view(torch.float32).tolist(), strict=True
        )
        self._drafts = {row: Draft.of_ranks(own[:n], odds[:n]) for (row, n), own, odds in rows}
        self._flat = tokens.flatten().tolist()
        return rest.tolist()

    def _packed(self, *others: torch.Tensor) -> torch.Tensor:
        bits = self._confidences.float().contiguous().view(torch.int32)
        return torch.cat([part.to(bits).flatten() for part in (self.ranked, bits, *others)])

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


def largest(scores: torch.Tensor) -> torch.Tensor:
    """The argmax `[n, slots]` of `[n, slots, any]`. NumPy's is nine times as fast as torch's."""
    is_plain = scores.is_cpu and scores.dtype is torch.float32
    return torch.from_numpy(scores.detach().numpy().argmax(2)) if is_plain else scores.argmax(2)


def ranked(
    scores: torch.Tensor, columns: torch.Tensor, ranks: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The chosen `columns` `[n, slots]` and the best others, and the softmax of their `scores`.

    `scores` is `[n, slots, any]`, and both results are `[n, slots, ranks]`.
    """
    chances, columns = scores.float().softmax(2).nan_to_num(), columns[..., None]
    if others := min(ranks, scores.shape[2]) - 1:
        columns = torch.cat((columns, chances.scatter(2, columns, -1.0).topk(others).indices), 2)
    return columns, chances.gather(2, columns)


class Drafter(Protocol):
    """A draft source's state for one batch. Verified drafts never change the output."""

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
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


@runtime_checkable
class Recycler(Protocol):
    """A drafter that learns from the target's logits at every verified slot, accepted or not."""

    def digest(self, logits: torch.Tensor) -> torch.Tensor:
        """Int32 `[slots, any]` for `logits` `[slots, vocabulary]`. It must not wait for a GPU."""

    def recycle(self, row: int, before: Sequence[int], tree: Tree, digests: np.ndarray) -> None:
        """Takes the `digests` `[slots, any]` of a block, whose root is the last token `before`."""


class Prices(NamedTuple):
    """In seconds: what an accepted token saves, and what one more token adds to the pass."""

    saved: float = 0.0
    verified: float = 0.0


@runtime_checkable
class Stepper(Protocol):
    """A drafter whose every token takes time. The controller keeps one such source's `prices`.

    They are zero until a pass has been timed, and stay None where time does not count.
    """

    prices: Prices | None


class Shortcut(Protocol):
    """Decides how each of the target's layers runs in one pass."""

    @property
    def first(self) -> int:
        """The layers before this one simply run, and a host need not ask."""

    def layer(
        self,
        index: int,
        x: torch.Tensor,
        run: Callable[[torch.Tensor], torch.Tensor],
        fill: Callable[[torch.Tensor], object],
    ) -> torch.Tensor:
        """The layer's output for its input `[tokens, hidden]`. It calls one of the two, or none.

        `run` is the whole layer, and `fill` only stores its K and V.
        """


class Lead(NamedTuple):
    """Every row's chain, and a `shortcut` past the `seconds` of their pass that are done."""

    drafts: Mapping[int, Draft]
    shortcut: Shortcut
    seconds: float


@runtime_checkable
class Leader(Protocol):
    """A drafter that runs the start of the pass itself. So that pass verifies its chains alone."""

    def lead(self, requests: Mapping[int, Request]) -> Lead | None:
        """`requests` are all the rows of the pass, in its order. Their limits may be 0."""


@runtime_checkable
class Filler(Protocol):
    """A drafter that runs all of the target's layers, in `passes` so far.

    If it `is_trusted`, greedy rows take its chains unverified, which changes their output.
    """

    passes: int
    is_trusted: bool

    def fill(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        """The chains to trust."""


# Makes a new drafter for each batch.
Source = Callable[[], Drafter]
