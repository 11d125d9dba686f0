"""The attention backend's logic. It does not import SGLang, so recorded batches replay anywhere."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kvcache import kernels
from kvcache.eviction.evictor import Evictor
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.layer import Batch, Mode
from kvcache.pool.shared import SharedPool
from kvcache.sparse.scanner import Scanner
from quant.kernels import backends
from quant.transfers import upload


class PoolAttention:
    """Attention over our pool. `batch` and `mode` describe the current forward pass.

    Args:
        slots: int32 `[rows, positions]`, SGLang's `req_to_token` table.
    """

    batch: Batch
    mode: Mode

    def __init__(
        self,
        pool: SharedPool,
        slots: torch.Tensor,
        evictor: Evictor | None = None,
        scanner: Scanner | None = None,
    ) -> None:
        self.pool, self._slots, self.evictor = pool, slots, evictor
        self.scanner = scanner
        self._inputs: list[torch.Tensor] = []

    @property
    def is_scanning(self) -> bool:
        return bool(self.scanner and self.mode == "decode" and not self.scanner.is_dense)

    @property
    def score_buffer(self) -> ScoreBuffer | None:
        return self.evictor.buffer if self.evictor else None

    def keep_input(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook. An eviction policy may need hidden states, which no backend gets."""
        hidden = kwargs["hidden_states"]
        if isinstance(hidden, tuple):
            # Before a static FP8 projection, SGLang's norm returns quantized output.
            codes, scale, _ = hidden
            hidden = codes.float() * scale
        self._inputs[:] = [hidden]

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        kind, lengths = forward_batch.forward_mode, forward_batch.seq_lens
        self.mode = "decode" if kind.is_decode_or_idle() or kind.is_target_verify() else "prefill"
        if self.mode == "prefill":
            lengths, counts = forward_batch.extend_prefix_lens, forward_batch.extend_seq_lens
            max_count = max(forward_batch.extend_seq_lens_cpu)
        elif kind.is_target_verify():
            max_count = forward_batch.spec_info.draft_token_num
            if (counts := getattr(forward_batch.spec_info, "counts", None)) is None:
                counts = torch.full_like(lengths, max_count)
        else:
            lengths, counts, max_count = lengths - 1, torch.ones_like(lengths), 1
        rows = forward_batch.req_pool_indices
        self.batch = self.pool.batch(self._slots, rows, lengths, counts, max_count)
        if self.mode == "prefill":
            self._note(forward_batch.extend_prefix_lens_cpu, forward_batch.extend_seq_lens_cpu)
        if self.evictor:
            # On a GPU, a decode step's blocks are padded, and reading their sizes would sync.
            known = counts.tolist() if counts.is_cpu else self.batch.counts
            self.evictor.begin(known or [max_count] * len(rows), self.mode)
        if self.scanner and self.mode == "decode":
            self.scanner.begin(rows.tolist(), lengths.tolist(), counts.tolist())

    def begin_step(
        self, mode: Mode, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int]
    ) -> None:
        """Switch to one step of the current forward pass: `counts` new tokens after `lengths`."""
        row_ids, starts, new = upload([rows, lengths, counts], self._slots.device, torch.long)
        self.mode = mode
        self.batch = self.pool.batch(self._slots, row_ids, starts, new, max(counts))
        self._note(lengths, counts)
        if self.evictor:
            self.evictor.begin(counts, mode)
        if self.scanner and mode == "decode":
            self.scanner.begin(rows, lengths, counts)

    def _note(self, lengths: Sequence[int], counts: Sequence[int]) -> None:
        """Gives the batch what the host knows, which saves a prefill some launches."""
        self.batch = replace(self.batch, counts=list(counts), has_history=any(lengths))

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> torch.Tensor:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        if not save_kv_cache:
            raise NotImplementedError("this model writes its cache itself, which accel's forbids")
        queries, keys, values = (x.reshape(len(x), -1, layer.head_dim) for x in (q, k, v))
        # Triton reads them where the joint projection left them.
        if self.scanner or backends.backend_on(q.device) != backends.TRITON:
            queries, keys, values = (x.contiguous() for x in (queries, keys, values))
        index, pages = layer.layer_id, self.pool.layers[layer.layer_id]
        if buffer := self.score_buffer:
            buffer.add(index, self._inputs.pop(), queries, keys, values, layer.scaling)
        if self.scanner and self.is_scanning:
            kernels.write(pages, self.batch, keys, values)
            return self.scanner.attend(index, pages, self.batch, queries, layer.scaling).flatten(1)
        return kernels.write_and_attend(
            pages, self.batch, self.mode, queries, keys, values, layer.scaling
        ).flatten(1)
