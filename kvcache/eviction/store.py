"""A store whose full-attention layers hold only the tokens that a policy keeps."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kvcache.eviction.evictor import Evictor
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, PREFILL_CHUNK, Rule
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.table import HeadTable
from kvcache.layer import Batch, Layer, LayerSpec, Mode, full_attention_layers
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS
from kvcache.store import Bookkeeping, Devices, Extent, Holding, KVStore
from kvcache.trees import Paths, Trees
from quant.transfers import overwrite, upload


class EvictingStore(KVStore):
    """`lengths` count the tokens seen. Between `begin` and `commit`, layers fill `score_buffer`.

    A prefill evicts when it is committed. Decoded tokens may still be rolled back, so they are
    evicted when the next forward begins.
    """

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        device: Devices,
        policy: Policy,
        rule: Rule,
        query_heads: int,
    ) -> None:
        self.policy, self.rule, self._query_heads = policy, rule, query_heads
        self._places = {index: place for place, index in enumerate(full_attention_layers(specs))}
        self._heads = specs[min(self._places)].heads
        super().__init__(specs, device)

    def reset(self) -> None:
        super().reset()
        self._drop_full_tables()
        self._evictor = self.new_evictor()
        self._head_tables: list[HeadTable] = []
        # Positions of padding fed to finished sequences, which eviction does not count.
        self._skipped: list[tuple[range, ...]] = []
        self._final_lengths: dict[int, int] = {}
        self._evicted = np.zeros((len(self._places), 0, self._heads), np.int32)
        # In `counted` tokens: where a sequence's pages end, and where its residual window starts.
        self._reserved: list[int] = []
        self._fresh_from: list[int] = []
        self._is_shared = False
        self._head_batches: list[Batch] = []
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._masks: dict[torch.device, torch.Tensor] = {}

    def new_evictor(self) -> Evictor:
        return Evictor(self.policy, self.rule, self.specs, self._query_heads, self.device)

    @property
    def constants(self) -> list[Any]:
        return [*self.specs, self.policy]

    @property
    def score_buffer(self) -> ScoreBuffer | None:
        return self._evictor.buffer

    @property
    def nbytes(self) -> int:
        """Bytes held, including the eviction states."""
        tensors = [*self._buffers.values(), *(table.tensor for table in self._head_tables)]
        tensors += [x for state in self._evictor.states.values() for x in state.tensors]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return super().nbytes + sum(storages.values())

    @property
    def counted(self) -> list[int]:
        """Each sequence's length as eviction counts it, without the padding after its end."""
        return [state.seen for state in self._evictor.states.values()]

    @property
    def held(self) -> np.ndarray:
        """`[evicting layers, sequences, heads]`: how many tokens each head has."""
        return np.array(self.counted, np.int32)[:, None] - self._evicted

    @property
    def is_lossless(self) -> bool:
        return False

    def is_due(self, sequence: int) -> bool:
        return self._evictor.states[sequence].is_due

    def finish(self, sequence: int, length: int) -> None:
        """Stores no token past this length until `resume`.

        A batch feeds its finished rows padding, which would push their real tokens out.
        """
        self._final_lengths.setdefault(sequence, length)

    def resume(self) -> None:
        self._final_lengths.clear()

    def next_chunk(self, counts: Sequence[int], is_prompt: bool) -> tuple[list[int], Mode]:
        """A chunk ends where the next eviction is due."""
        counts, mode = super().next_chunk(counts, is_prompt)
        seen, step = self.counted or [0] * len(counts), PREFILL_CHUNK if is_prompt else EVICT_EVERY
        return [min(count, step - at % step) for count, at in zip(counts, seen, strict=True)], mode

    def can_truncate(self, sequence: int, length: int) -> bool:
        state, runs = self._evictor.states[sequence], self._skipped[sequence]
        counted = length - sum(len(range(run.start, min(run.stop, length))) for run in runs)
        # Tokens before an eviction attended to ones that it dropped, so cannot be recomputed.
        least = min(state.seen, state.scored_at) if state.min_length else 0
        return counted >= least and super().can_truncate(sequence, length)

    def residual_start(self, sequence: int) -> int:
        start = max(self._fresh_from[sequence], super().residual_start(sequence))
        return start if self.recent else 0

    def begin(self, counts: Sequence[int], mode: Mode, trees: Trees | None = None) -> None:
        super().begin(counts, mode, trees)
        if not self._head_tables:
            self._start(len(counts))
        ends = [seen + count for seen, count in zip(self.counted, counts, strict=True)]
        with self._emptied_on_failure():
            if self._evict() or self._is_shared or any(map(int.__gt__, ends, self._reserved)):
                # Pages are reserved up to the next eviction, so the tables change once until then.
                is_step = mode == "decode"
                self._fit([n + -n % EVICT_EVERY for n in ends] if is_step else ends, is_step)
        self._fill_batches(counts)
        masks = self._ancestors()
        self._masks = {on: upload(masks, on, torch.int32) for on in self._buffers if masks}
        self._evictor.begin(counts, mode)

    def operands(self, index: int) -> tuple[Layer, Batch]:
        if (place := self._places.get(index)) is None:
            return super().operands(index)
        batch = self._head_batches[place]
        if self._mode == "prefill":
            batch = replace(batch, counts=self.counts, has_history=any(self.lengths))
        elif self.trees and self._masks:
            batch = replace(batch, ancestors=self._masks[self.devices[index]])
        return self.layers[index], batch

    def extent(self, index: int) -> Extent:
        if (place := self._places.get(index)) is None:
            return super().extent(index)
        return Extent(self._head_tables[place].tensor, self._held[place], self._starts[place])

    def holding(self, index: int) -> Holding:
        if (place := self._places.get(index)) is None:
            return super().holding(index)
        starts = np.minimum(self._fresh_from, self.counted)[:, None] - self._evicted[place]
        ends = self.held[place]
        return Holding(self._head_tables[place].tensor, 0 * ends, ends, np.maximum(starts, 0))

    def bookkeeping(self) -> Bookkeeping:
        saved = super().bookkeeping()
        saved["evicted"] = torch.from_numpy(self._evicted.copy())
        saved["fresh_from"] = torch.tensor(self._fresh_from, device="cpu")
        for sequence, state in self._evictor.states.items():
            runs = [(run.start, run.stop) for run in self._skipped[sequence]]
            own = state.saved() | {"padding": torch.tensor(runs, dtype=torch.long, device="cpu")}
            saved |= {f"eviction.{sequence}.{name}": x for name, x in own.items()}
        return saved

    def allocate(self, saved: Bookkeeping) -> None:
        super().allocate(saved)
        self._start(len(self.lengths))
        self._evicted[:] = saved["evicted"].numpy()
        self._fresh_from, states = saved["fresh_from"].tolist(), self._evictor.states
        for sequence, state in states.items():
            prefix = f"eviction.{sequence}."
            own = {k.removeprefix(prefix): x for k, x in saved.items() if k.startswith(prefix)}
            self._skipped[sequence] = tuple(range(*run) for run in own["padding"].tolist())
            states[sequence] = state.restored(own, self.device)
        self._fit(self.counted, True)

    def commit(self, is_last_chunk: bool = True) -> None:
        states = self._evictor.states
        self._evictor.commit(range(len(self.lengths)), self.counts)
        for sequence, final in self._final_lengths.items():
            start, end = max(self.lengths[sequence], final), self._ends[sequence]
            if start < end:
                states[sequence] = states[sequence].truncated(states[sequence].seen + start - end)
                self._skip(sequence, start, end)
        super().commit()
        if self._mode == "prefill":
            with self._emptied_on_failure():
                self._evict()
                self._fit(self.counted, is_last_chunk)

    def truncate(self, lengths: Sequence[int]) -> None:
        skipped = [
            tuple(range(run.start, min(run.stop, length)) for run in runs if run.start < length)
            for runs, length in zip(self._skipped, lengths, strict=True)
        ]
        states = {
            sequence: state.truncated(lengths[sequence] - sum(map(len, skipped[sequence])))
            for sequence, state in self._evictor.states.items()
        }
        super().truncate(lengths)
        self._evictor.states, self._skipped = states, skipped

    def select(self, sequences: Sequence[int]) -> None:
        sequences = [range(len(self.lengths))[sequence] for sequence in sequences]
        super().select(sequences)
        self._evictor.states = dict(enumerate(self._evictor.states[old] for old in sequences))
        self._skipped = [self._skipped[sequence] for sequence in sequences]
        self._fresh_from = [self._fresh_from[sequence] for sequence in sequences]
        self._evicted = self._evicted[:, list(sequences)]
        for table in self._head_tables:
            table.select(sequences)
        self._is_shared |= len(set(sequences)) < len(sequences)
        self._reserved, self._head_batches = [-1] * len(sequences), []

    def _move_paths(self, paths: Paths) -> None:
        with self._emptied_on_failure():
            super()._move_paths(paths)
            states = self._evictor.states
            for sequence, (count, path) in enumerate(zip(self.counts, paths, strict=True)):
                states[sequence] = states[sequence].led_by(path, count)

    @contextmanager
    def _emptied_on_failure(self) -> Iterator[None]:
        """Resets the store on an error: a half-done compaction would silently corrupt outputs."""
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def _start(self, sequences: int) -> None:
        self._head_tables = [HeadTable(self.layers[index], sequences) for index in self._places]
        for sequence in range(sequences):
            self._evictor.admit(sequence)
        self._skipped, self._reserved = [()] * sequences, [-1] * sequences
        self._fresh_from = [0] * sequences
        self._evicted = np.zeros((len(self._places), sequences, self._heads), np.int32)

    def _skip(self, sequence: int, start: int, stop: int) -> None:
        runs = self._skipped[sequence]
        if runs and runs[-1].stop == start:
            runs, start = runs[:-1], runs[-1].start
        self._skipped[sequence] = (*runs, range(start, stop))

    def _evict(self) -> bool:
        states = self._evictor.states
        due = [sequence for sequence, state in states.items() if state.is_due]
        if not due:
            return False
        if self._is_shared:
            # Compaction writes, so a sequence first needs its own copies of those pages.
            first = self.held
            for sequence in due:
                first[:, sequence] -= states[sequence].movable
            self._fit(self.counted, False, first)
        self._fill_batches([0] * len(states))
        for sequence in due:
            operands = [(x, batch.only(sequence)) for x, batch in map(self.operands, self._places)]
            dropped = self._evictor.evict(sequence, operands)
            self._evicted[:, sequence] += dropped
            self._fresh_from[sequence] = max(self._fresh_from[sequence], states[sequence].scored)
        return True

    def _fit(self, ends: list[int], may_shrink: bool, first: np.ndarray | None = None) -> None:
        """Allocates pages up to `ends`, writable from `first` (default: the current ends) on."""
        needed = -((self._evicted - np.array(ends, np.int32)[:, None]) // PAGE_TOKENS)
        written_from = (self.held if first is None else first) // PAGE_TOKENS
        for table, pages, column in zip(self._head_tables, needed, written_from, strict=True):
            table.fit(pages, column, may_shrink)
        self._reserved, self._head_batches = ends, []

    def _fill_batches(self, counts: Sequence[int]) -> None:
        """The batches are views of one buffer for each device, which a decode step refills."""
        held, seen = self.held, self.counted
        starts = list(map(min, self._fresh_from, seen))
        self._fresh_from = [
            max(start, length + count - self._residual_capacity)
            for start, length, count in zip(starts, seen, counts, strict=True)
        ]
        residual_starts = np.maximum(np.array(starts)[:, None] - self._evicted, 0)
        self._held, self._starts = held, residual_starts
        parts = (held, residual_starts, [0, *itertools.accumulate(counts)], range(len(counts)))
        numbers = torch.from_numpy(np.concatenate(parts, axis=None).astype(np.int32))
        # Only a GPU's launches depend on it.
        is_cpu = all(device.type == "cpu" for device in set(self.devices))
        most = max(MAX_DECODE_TOKENS, *counts) if is_cpu else max(counts)
        if self._head_batches and self._head_batches[0].max_tokens == most:
            for buffer in self._buffers.values():
                overwrite(buffer, numbers)
            return
        with torch.inference_mode(False):
            devices = [self.devices[index] for index in self._places]
            self._buffers = {device: upload(numbers, device).clone() for device in set(devices)}
        views = {on: x.split([np.size(part) for part in parts]) for on, x in self._buffers.items()}
        self._head_batches = []
        for place, (table, device) in enumerate(zip(self._head_tables, devices, strict=True)):
            lengths, firsts, offsets, residuals = views[device]
            lengths, firsts = lengths.view(held.shape)[place], firsts.view(held.shape)[place]
            self._head_batches.append(
                Batch(table.tensor, lengths, offsets, firsts, residuals, most)
            )
