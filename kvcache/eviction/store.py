"""A store whose full-attention layers hold only the tokens that a policy keeps."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, PREFILL_CHUNK, Rule
from kvcache.eviction.score_buffer import ScoreBuffer, evicting_layers
from kvcache.eviction.state import EvictionState
from kvcache.eviction.table import HeadTable
from kvcache.layer import Batch, Layer, LayerSpec, Mode
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS
from kvcache.store import KVStore


class EvictingStore(KVStore):
    """`lengths` count the tokens seen. Between `begin` and `commit`, each layer fills `notebook`.

    A prefill evicts when it is committed. Decoded tokens may yet be taken back, so they are evicted
    when the next pass begins.

    Attributes:
        last_lengths: these sequences have ended, and keep no token past these lengths. A batch
            feeds them padding, which would push their real tokens out.
    """

    def __init__(
        self, specs: Sequence[LayerSpec], device: torch.device, policy: Policy, rule: Rule
    ) -> None:
        self.policy, self.rule = policy, rule
        self._places = {index: place for place, index in enumerate(evicting_layers(specs))}
        super().__init__(specs, device)

    def reset(self) -> None:
        super().reset()
        del self._tables[None]
        self.notebook: ScoreBuffer | None = None
        self._head_tables: list[HeadTable] = []
        self._ledgers: list[EvictionState] = []
        # Tokens that were seen after a sequence had ended, and that no ledger counts.
        self._skipped: list[tuple[range, ...]] = []
        self.last_lengths: dict[int, int] = {}
        self._evicted = np.zeros((len(self._places), 0, self._heads), np.int32)
        # In the tokens that its ledger counts: where a sequence's pages end, and its residual
        # window starts.
        self._reserved: list[int] = []
        self._fresh_from: list[int] = []
        self._is_shared = False
        self._head_batches: list[Batch] = []
        self._numbers = torch.empty(0, dtype=torch.int32)

    @property
    def nbytes(self) -> int:
        """As in `KVStore`, and the policy's notes, priorities and memory."""
        tensors = [self._numbers, *(table.tensor for table in self._head_tables)]
        tensors += [x for ledger in self._ledgers for x in ledger.tensors]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return super().nbytes + sum(storages.values())

    @property
    def held(self) -> np.ndarray:
        """`[evicting layers, sequences, heads]`: how many tokens each head has."""
        return (
            np.array([ledger.seen for ledger in self._ledgers], np.int32)[:, None] - self._evicted
        )

    def until_eviction(self, sequence: int) -> int:
        """A block of up to so many tokens sees what single steps would."""
        return EVICT_EVERY - self._ledgers[sequence].seen % EVICT_EVERY

    def is_due(self, sequence: int) -> bool:
        return self._ledgers[sequence].is_due

    @property
    def is_lossless(self) -> bool:
        return False

    def next_chunk(self, counts: Sequence[int], is_prompt: bool) -> tuple[list[int], Mode]:
        """A chunk ends where the next eviction is due."""
        counts, mode = super().next_chunk(counts, is_prompt)
        seen = [ledger.seen for ledger in self._ledgers] or [0] * len(counts)
        step = PREFILL_CHUNK if is_prompt else EVICT_EVERY
        return [min(count, step - at % step) for count, at in zip(counts, seen, strict=True)], mode

    def reaches(self, sequence: int, length: int) -> bool:
        ledger, runs = self._ledgers[sequence], self._skipped[sequence]
        counted = length - sum(len(range(run.start, min(run.stop, length))) for run in runs)
        # The tokens before an eviction have read some that it dropped.
        least = min(ledger.seen, ledger.judged_at) if ledger.shortest else 0
        return counted >= least and super().reaches(sequence, length)

    def residual_start(self, sequence: int) -> int:
        return (
            max(self._fresh_from[sequence], super().residual_start(sequence)) if self.recent else 0
        )

    def begin(self, counts: Sequence[int], mode: Mode) -> None:
        super().begin(counts, mode)
        if not self._ledgers:
            self._start(len(counts))
        ends = [ledger.seen + count for ledger, count in zip(self._ledgers, counts, strict=True)]
        with self._emptied_on_failure():
            if self._evict() or self._is_shared or any(map(int.__gt__, ends, self._reserved)):
                # A step's pages are reserved at once, so that the tables change once in that time.
                is_step = mode == "decode"
                self._fit([n + -n % EVICT_EVERY for n in ends] if is_step else ends, is_step)
        self._fill_batches(counts)
        shape = (len(self._places), self._heads, sum(counts), self.policy.feature_size)
        notes = torch.empty(shape, dtype=torch.float32, device=self.device)
        self.notebook = ScoreBuffer(self.policy, self.specs, notes, is_deferred=mode == "decode")

    def operands(self, index: int) -> tuple[Layer, Batch]:
        if (place := self._places.get(index)) is None:
            return super().operands(index)
        return self.layers[index], self._head_batches[place]

    def commit(self, is_last_chunk: bool = True) -> None:
        if self.notebook is None:
            raise ValueError("no pass has begun")
        parts = self.notebook.close().split(list(self.counts), 2)
        for sequence, (notes, start) in enumerate(zip(parts, self.lengths, strict=True)):
            end = start + notes.shape[2]
            last = min(end, max(start, self.last_lengths.get(sequence, end)))
            if last > start:
                own = notes[:, :, : last - start]
                own = own.clone() if len(parts) > 1 else own
                self._ledgers[sequence] = self._ledgers[sequence].extended(own)
            if last < end:
                self._skip(sequence, last, end)
        self.notebook = None
        super().commit()
        if self._mode == "prefill":
            with self._emptied_on_failure():
                self._evict()
                self._fit([ledger.seen for ledger in self._ledgers], is_last_chunk)

    def truncate(self, lengths: Sequence[int]) -> None:
        skipped = [
            tuple(range(run.start, min(run.stop, length)) for run in runs if run.start < length)
            for runs, length in zip(self._skipped, lengths, strict=True)
        ]
        ledgers = [
            ledger.truncated(length - sum(map(len, runs)))
            for ledger, length, runs in zip(self._ledgers, lengths, skipped, strict=True)
        ]
        super().truncate(lengths)
        self._ledgers, self._skipped = ledgers, skipped

    def select(self, sequences: Sequence[int]) -> None:
        sequences = [range(len(self.lengths))[sequence] for sequence in sequences]
        super().select(sequences)
        self._ledgers = [self._ledgers[sequence] for sequence in sequences]
        self._skipped = [self._skipped[sequence] for sequence in sequences]
        self._fresh_from = [self._fresh_from[sequence] for sequence in sequences]
        self._evicted = self._evicted[:, list(sequences)]
        for table in self._head_tables:
            table.select(sequences)
        self._is_shared |= len(set(sequences)) < len(sequences)
        self._reserved, self._head_batches = [-1] * len(sequences), []

    @contextmanager
    def _emptied_on_failure(self) -> Iterator[None]:
        """Rows that have been moved in only some layers would give wrong answers unnoticed."""
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def _start(self, sequences: int) -> None:
        self._head_tables = [HeadTable(self.layers[index], sequences) for index in self._places]
        self._ledgers = [EvictionState.start(self.policy, self.rule)] * sequences
        self._skipped, self._reserved = [()] * sequences, [-1] * sequences
        self._fresh_from = [0] * sequences
        self._evicted = np.zeros((len(self._places), sequences, self._heads), np.int32)

    def _skip(self, sequence: int, start: int, stop: int) -> None:
        runs = self._skipped[sequence]
        if runs and runs[-1].stop == start:
            runs, start = runs[:-1], runs[-1].start
        self._skipped[sequence] = (*runs, range(start, stop))

    def _evict(self) -> bool:
        due = [sequence for sequence, ledger in enumerate(self._ledgers) if ledger.is_due]
        if not due:
            return False
        held, judged = self.held, {sequence: self._ledgers[sequence].judge() for sequence in due}
        if self._is_shared:
            first = held.copy()
            for sequence, (_, verdict) in judged.items():
                first[:, sequence] -= verdict.tail + verdict.order.shape[2]
            self._fit([ledger.seen for ledger in self._ledgers], False, first)
        self._fill_batches([0] * len(self._ledgers))
        for sequence, (ledger, (order, kept, tail)) in judged.items():
            for index, place in self._places.items():
                batch = self._head_batches[place].only(sequence)
                kernels.compact(self.layers[index], batch, order[place], kept[place], tail)
            self._evicted[:, sequence] += order.shape[2] - kept.cpu().numpy()
            self._ledgers[sequence] = ledger
            self._fresh_from[sequence] = max(self._fresh_from[sequence], ledger.judged)
        return True

    def _fit(self, ends: list[int], may_shrink: bool, first: np.ndarray | None = None) -> None:
        """Pages for sequences of these lengths, to be written from `first` or their ends on."""
        needed = -((self._evicted - np.array(ends, np.int32)[:, None]) // PAGE_TOKENS)
        written_from = (self.held if first is None else first) // PAGE_TOKENS
        for table, pages, column in zip(self._head_tables, needed, written_from, strict=True):
            table.fit(pages, column, may_shrink)
        self._reserved, self._head_batches = ends, []

    def _fill_batches(self, counts: Sequence[int]) -> None:
        """The batches are views of one buffer, so that a step builds none."""
        held, seen = self.held, [ledger.seen for ledger in self._ledgers]
        starts = list(map(min, self._fresh_from, seen))
        self._fresh_from = [
            max(start, length + count - self._residual_capacity)
            for start, length, count in zip(starts, seen, counts, strict=True)
        ]
        residual_starts = np.maximum(np.array(starts)[:, None] - self._evicted, 0)
        parts = (held, residual_starts, [0, *itertools.accumulate(counts)], range(len(counts)))
        numbers = torch.from_numpy(np.concatenate(parts, axis=None).astype(np.int32))
        # Only a GPU's launches depend on it.
        most = max(counts) if self.device.type != "cpu" else max(MAX_DECODE_TOKENS, *counts)
        if self._head_batches and self._head_batches[0].most_tokens == most:
            self._numbers.copy_(numbers)
            return
        with torch.inference_mode(False):
            self._numbers = numbers.to(self.device, copy=True)
        *per_head, offsets, residuals = self._numbers.split([np.size(part) for part in parts])
        self._head_batches = [
            Batch(table.tensor, lengths, offsets, own_starts, residuals, most)
            for table, lengths, own_starts in zip(
                self._head_tables, *(part.view(held.shape) for part in per_head), strict=True
            )
        ]
