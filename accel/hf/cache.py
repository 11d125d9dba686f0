"""The KV store as a transformers `Cache`."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import Cache

from accel.config.schema import Location
from accel.errors import AccelError
from accel.hf.cache_identity import CacheIdentity
from accel.hf.recurrent_state import RecurrentStates
from accel.hf.token_log import TokenLog
from accel.probe.trace import CACHE_KEYWORD
from accel.runtime.draft_sources import draft_limit
from drafters.base import Shortcut
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.store import EvictingStore
from kvcache.store import KVStore
from kvcache.trees import Paths, Trees

__all__ = ["CACHE_KEYWORD", "Composition", "ModelReference", "PagedCache"]


class Composition(NamedTuple):
    """How a cache was joined from documents.

    Attributes:
        exact: how many first tokens were read as a prompt is. Cut back to them, it is plain.
        joined: where the documents end.
        adapter: the digest of the adapters that later tokens go through, if any.
        least: it cannot be cut back further than this.
    """

    exact: int
    joined: int
    adapter: str | None
    least: int = 0


class ModelReference(weakref.ref[Any]):
    """Copies of a cache share it, and a pickle leaves it out."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class PagedCache(Cache):
    """Transformers counts columns of a padded batch, while the store holds only real tokens.

    Attributes:
        identity: the weights and settings that made it. None only in accel's internal passes.
        model: the one that last used it, which `save` needs.
        composition: how it was joined from documents, if it was.
        is_document: whether it reads one with Attuner's adapters for that.
        is_disposable: whether it is an assistant model's, which resets if it cannot roll back.
        states: a hybrid's recurrent states.
        is_decoding: whether `generate` runs. It changes no mask but to show the new tokens.
        may_run_ahead: whether it may then run one step too many, and crop it.
        aux_layers: the layers whose outputs a drafter reads.
        aux_hidden: those outputs since it last did, by pass and sequence.
        running_columns: during a pass, the cached columns as the stock layers should count them.
        ragged: during `forward_ragged`, each sequence's count of tokens, and its `are_given`.
        trees: then also their ancestors, unless they are chains.
        shortcut: during a pass that a drafter has begun, the way past what is done.
        handed: what the running layer gave to `update`.
    """

    is_compileable = False
    is_croppable = True
    model: ModelReference | None = None
    composition: Composition | None = None
    is_document = False

    def __init__(self, store: KVStore, identity: CacheIdentity | None = None) -> None:
        super().__init__(layers=[])
        self.store, self.identity, self.log = store, identity, TokenLog()
        self.is_prefilling = self.is_decoding = self.may_run_ahead = self.is_disposable = False
        self.aux_layers: tuple[int, ...] = ()
        self.aux_hidden: list[Sequence[torch.Tensor]] = []
        self.states: RecurrentStates | None = None
        self.running_columns: int | None = None
        self.ragged: tuple[list[int], bool] | None = None
        self.trees: Trees | None = None
        self.shortcut: Shortcut | None = None
        self.handed: tuple[torch.Tensor, ...] = ()
        self._columns = 0
        self._pad_columns: list[list[int]] = []

    @property
    def nbytes(self) -> int:
        """Bytes held: pages, whether filled or not, residual windows, page tables and states."""
        return self.store.nbytes + (self.states.nbytes if self.states else 0)

    @property
    def token_ids(self) -> list[torch.Tensor]:
        """Each row's `[tokens]`, without padding. One that came as an embedding is negative."""
        rows = enumerate(self.store.lengths)
        return [torch.from_numpy(self.log.read(row, length)[0]) for row, length in rows]

    @property
    def is_adapted(self) -> bool:
        """Whether new tokens go through the model's adapters for documents."""
        return self.is_document or bool(self.composition and self.composition.adapter)

    def save(self, path: Location) -> None:
        """Writes a safetensors file that `accel.load_cache` opens, and only its owner may read."""
        if (model := self.model() if self.model else None) is None:
            raise AccelError("a cache can be saved only while the model that made it is loaded")
        model._save_cache(self, path)

    @property
    def evicting(self) -> EvictingStore | None:
        """The store, if it evicts."""
        return self.store if isinstance(self.store, EvictingStore) else None

    @property
    def score_buffer(self) -> ScoreBuffer | None:
        """What the running pass fills for an eviction policy."""
        return getattr(self.store, "score_buffer", None)

    def draft_limit(self, row: int, width: int, room: int) -> int:
        """`draft_sources.draft_limit` for one row."""
        return draft_limit(width, room, store.counted[row] if (store := self.evicting) else None)

    @contextmanager
    def prefilling(self) -> Iterator[None]:
        """Treats every forward as a prefill, whose tokens attend to each other unquantized."""
        self.is_prefilling = True
        try:
            yield
        finally:
            self.is_prefilling = False

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Rolls back a chunked forward that fails, or empties the store if it cannot roll back."""
        before = self.store.lengths
        try:
            yield
        except BaseException:
            if before and self.can_roll_back(before):
                self.truncate(before)
            else:
                self.reset()
            raise

    def can_roll_back(self, lengths: Sequence[int]) -> bool:
        rows = range(len(self.store.lengths))
        return len(lengths) == len(rows) and all(map(self.can_truncate, rows, lengths))

    def can_truncate(self, row: int, length: int) -> bool:
        is_kept = not self.states or self.states.sequences[row].can_truncate(length)
        is_whole = not self.composition or length >= self.composition.least
        return is_kept and is_whole and self.store.can_truncate(row, length)

    def truncate(self, lengths: Sequence[int]) -> None:
        """Shortens each row's tokens, and leaves the columns as they are."""
        rows = list(zip(self.states.sequences, lengths, strict=True)) if self.states else []
        if lost := [length for state, length in rows if not state.can_truncate(length)]:
            raise AccelError(
                f"cannot go back to {lost[0]} tokens: a recurrent layer undoes only its last block"
            )
        if self.composition and min(lengths) < (least := self.composition.least):
            raise AccelError(f"cannot go back into the {least} tokens that a memory has recalled")
        states = [state.truncated(length) for state, length in rows]
        self.store.truncate(lengths)
        if self.states:
            self.states.sequences = states
        if self.composition and max(lengths) <= self.composition.exact:
            self.composition = None
        elif self.composition and min(lengths) < self.composition.joined:
            self.composition = self.composition._replace(joined=min(lengths))

    def keep_paths(self, paths: Paths) -> None:
        """Keeps one path of each of the last pass's trees."""
        starts = [end - n for end, n in zip(self.store.lengths, self.store.counts, strict=True)]
        self.log.keep_paths(starts, paths)
        self.store.keep_paths(paths)

    def add_columns(self, columns: int, real: torch.Tensor | None) -> None:
        """Counts a forward's columns. `real` `[batch, columns]` is false on padding."""
        self._pad_columns = self._pad_columns or [[] for _ in self.store.lengths]
        if real is not None:
            for row, column in (~real).nonzero().tolist():
                self._pad_columns[row].append(self._columns + column)
        self._columns += columns

    def commit_written(self, ids: Sequence[int]) -> None:
        """Ends a pass of one sequence, whose K and V did not come from a forward."""
        start = self.store.lengths[0]
        tokens = torch.tensor([ids, range(start, start + len(ids))], device="cpu")
        self.log.write([start] if start else [], [len(ids)], tokens)
        self.store.commit()
        self.add_columns(len(ids), None)

    def real_columns(self) -> np.ndarray:
        """Bool `[batch, columns]`, false on padding."""
        real = np.ones((len(self._pad_columns), self._columns), bool)
        for row, pads in zip(real, self._pad_columns, strict=True):
            row[pads] = False
        return real

    def pad_rows_to_longest(self) -> None:
        """Counts the columns again, after rows have advanced separately in the store."""
        if not self.get_seq_length():
            return
        rows = zip(self.store.lengths, self._pad_columns, strict=True)
        ends = [length + len(pads) for length, pads in rows]
        self._columns = max(ends)
        for pads, end in zip(self._pad_columns, ends, strict=True):
            pads.extend(range(end, self._columns))

    def follow_mask(self, shown: torch.Tensor) -> None:
        """Drops the tokens that a new mask `[batch, cached columns]` hides at the end of a row.

        A chat does that to the padding that `generate` wrote after a row had finished.
        """
        if shown.sum(1).tolist() == self.store.lengths or len(shown) != self.batch_size:
            return
        lengths, pads = [], []
        for row, old_pads in zip(shown.tolist(), self._pad_columns, strict=True):
            end = max((column + 1 for column, is_shown in enumerate(row) if is_shown), default=0)
            pads.append([column for column, is_shown in enumerate(row) if not is_shown])
            lengths.append(self._columns - len(pads[-1]))
            if pads[-1] != sorted({*old_pads, *range(end, self._columns)}):
                raise AccelError("attention_mask may change for cached tokens only at a row's end")
        self.truncate(lengths)
        self._pad_columns = pads

    def keep(self, rows: Sequence[int], real: np.ndarray) -> None:
        """Keeps a prefix of these rows, laid out as `real` `[rows, columns]`, false on padding."""
        if list(rows) != list(range(self.batch_size)):
            self.batch_select_indices(rows)
        self.truncate(real.sum(1).tolist())
        self._columns = real.shape[1]
        self._pad_columns = [np.flatnonzero(~row).tolist() for row in real]

    def crop(self, tokens_to_remove: int) -> None:
        """Removes `-tokens_to_remove` columns. A positive number is a length to keep."""
        amount = int(tokens_to_remove)
        columns = min(amount, self._columns) if amount > 0 else self._columns + amount
        if columns < 0 and not self.is_disposable:
            raise AccelError(f"cannot remove {-amount} tokens from a cache of {self._columns}")
        if columns == self._columns:
            return
        pads = [[column for column in row if column < columns] for row in self._pad_columns]
        lengths = [columns - len(row) for row in pads]
        try:
            self.truncate(lengths)
            self._columns, self._pad_columns = columns, pads
        except ValueError:
            if not self.is_disposable:
                raise
            self.reset()

    def reset(self) -> None:
        if any(self.store.skipped):
            self.store = KVStore(self.store.specs, self.store.devices)
        self.store.reset()
        self.states, self.composition = self.states and RecurrentStates(), None
        self._columns, self._pad_columns, self.log = 0, [], TokenLog()

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if self._pad_columns:
            every = torch.arange(self.batch_size, device="cpu")
            rows = every[torch.as_tensor(indices, device="cpu")].view(-1).tolist()
            self.store.select(rows)
            self.log.select(rows)
            if self.states:
                self.states.sequences = [self.states.sequences[row] for row in rows]
            self._pad_columns = [list(self._pad_columns[row]) for row in rows]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = range(len(self._pad_columns))
        self.batch_select_indices([row for row in rows for _ in range(repeats)])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self.running_columns is not None:
            return self.running_columns
        # An evicting store empties itself if an eviction is interrupted.
        if self._columns and not self.store.lengths:
            self.reset()
        return self._columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def update(self, key_states: Any, value_states: Any, *unused: Any, **more: Any) -> Any:
        """Hands K and V through. The attention function stores them, since it has the queries."""
        if self.running_columns is None:
            raise AccelError("an accel cache works only with the model that accel.load returned")
        self.handed = key_states, value_states
        return self.handed

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def has_previous_state(self, *unused: Any, **more: Any) -> bool:
        return any(self.store.lengths)

    def columns_of(self, row: int) -> int:
        """A row's tokens and the padding among them, while rows advance separately."""
        return self.store.lengths[row] + len(self._pad_columns[row]) if self._pad_columns else 0

    @property
    def batch_size(self) -> int:
        return len(self._pad_columns) or -1

    @property
    def is_initialized(self) -> bool:
        return bool(self._pad_columns)

    @property
    def is_user_defined(self) -> bool:
        """Whether it was passed to `generate`, and so outlives it."""
        return getattr(self, "_is_user_defined", False)

    @property
    def is_sliding(self) -> list[bool]:
        return [spec.window is not None for spec in self.store.specs]

    def __bool__(self) -> bool:
        """Phi-3's `generate` would drop an empty cache before a long prompt, if it were true."""
        return bool(self._columns)

    def __len__(self) -> int:
        return len(self.store.specs)

    def __repr__(self) -> str:
        return f"PagedCache(lengths={self.store.lengths}, nbytes={self.nbytes})"
