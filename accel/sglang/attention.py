"""The attention backend's logic. It does not import SGLang, so recorded batches replay anywhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from accel.sglang.chunks import pieces_of
from accel.sglang.rows import Rows, Use, output_of, rows_of
from kvcache import kernels
from kvcache.eviction.pooled import PoolEvictor
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.layer import Batch, Mode
from kvcache.pool.shared import SharedPool
from kvcache.sparse.scanner import Scanner
from kvcache.trees import Paths
from quant.kernels import backends
from quant.transfers import upload


class PoolAttention:
    """Attention over our pool. `batches`, one for each layer, and `mode` describe the forward pass.

    Args:
        slots: int32 `[rows, positions]`, SGLang's `req_to_token` table.
        uses: how each of SGLang's attention modules uses the pool.
    """

    batches: list[Batch]
    mode: Mode
    attuner: Any = None

    def __init__(
        self,
        pool: SharedPool,
        slots: torch.Tensor,
        uses: Mapping[Any, Use],
        evictor: PoolEvictor | None = None,
        scanner: Scanner | None = None,
    ) -> None:
        self.pool, self._slots, self.evictor = pool, slots, evictor
        self.scanner, self._uses = scanner, uses
        self._inputs: list[torch.Tensor] = []
        # The new K and V of layers whose pages later layers read too.
        self._lent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def is_scanning(self) -> bool:
        return bool(self.scanner and self.mode == "decode" and not self.scanner.is_dense)

    @property
    def score_buffer(self) -> ScoreBuffer | None:
        return self.evictor.buffer if self.evictor else None

    def keep_input(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook. An eviction policy may need hidden states, which no backend gets."""
        # Most take the positions first, and transformers' modules the hidden states.
        given = (x for x in args if isinstance(x, tuple) or x.is_floating_point())
        self._keep(kwargs["hidden_states"] if "hidden_states" in kwargs else next(given))

    def _keep(self, hidden: Any) -> None:
        if isinstance(hidden, tuple):
            # Before a static FP8 projection, SGLang's norm returns quantized output.
            codes, scale, _ = hidden
            hidden = codes.float() * scale
        self._inputs[:] = [hidden.flatten(0, -2)]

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
        self.batches = self.pool.batches(self._slots, rows, lengths, counts, max_count)
        if trees := kind.is_target_verify() and getattr(forward_batch.spec_info, "trees", None):
            masks = [mask for tree in trees for mask in tree]
            self._change(ancestors=upload(masks, rows.device, torch.int32))
        if self.mode == "prefill":
            self._note(forward_batch.extend_prefix_lens_cpu, forward_batch.extend_seq_lens_cpu)
        if self.attuner:
            self.attuner.begin(self.batches[0])
        if self.evictor:
            # On a GPU, a decode step's blocks are padded, and reading their sizes would sync.
            known = counts.tolist() if counts.is_cpu else self.batches[0].counts
            self.evictor.begin(known or [max_count] * len(rows), self.mode)
        if self.scanner and self.mode == "decode":
            self.scanner.begin(
                rows.tolist(), lengths.tolist(), counts.tolist(), trees=trees or None
            )

    def keep_paths(self, paths: Paths) -> None:
        """After a pass of trees, moves each request's accepted tokens to their positions."""
        kernels.keep_paths([*zip(self.pool.layers, self.batches, strict=True)], paths)
        if self.evictor:
            self.evictor.keep_paths(paths)

    def begin_step(
        self, mode: Mode, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int]
    ) -> None:
        """Switch to one step of the current forward pass: `counts` new tokens after `lengths`."""
        row_ids, starts, new = upload([rows, lengths, counts], self._slots.device, torch.long)
        self.mode = mode
        self.batches = self.pool.batches(self._slots, row_ids, starts, new, max(counts))
        self._note(lengths, counts)
        if self.attuner:
            self.attuner.begin(self.batches[0])
        if self.evictor:
            self.evictor.begin(counts, mode)
        if self.scanner and mode == "decode":
            self.scanner.begin(rows, lengths, counts)

    def _note(self, lengths: Sequence[int], counts: Sequence[int]) -> None:
        """Gives the batch what the host knows, which saves a prefill some launches."""
        self._sizes = lengths, counts
        self._change(counts=list(counts), has_history=any(lengths))

    def _change(self, **known: Any) -> None:
        distinct = {id(batch): batch for batch in self.batches}
        noted = {key: replace(batch, **known) for key, batch in distinct.items()}
        self.batches = [noted[id(batch)] for batch in self.batches]

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> torch.Tensor:
        """As `rows_of` takes them. Returns `[tokens, query_heads * value_dim]`."""
        use = self._uses[layer]
        spec = self.pool.layers[use.layer].spec
        rows = rows_of(q, k, v, layer, spec, use, save_kv_cache, options)
        return output_of(self.attend(use, rows, layer.scaling), layer)

    def attend(self, use: Use, rows: Rows, scale: float) -> torch.Tensor:
        """Stores the rows, and returns their attention, `[tokens, query_heads, value_dim]`."""
        index, is_decode = use.layer, self.mode == "decode"
        pages, batch, queries = self.pool.layers[index], self.batches[index], rows.queries
        keys, values = rows.new or self._lent[index]
        # Triton reads them where the joint projection left them.
        if self.scanner or backends.backend_on(queries.device) != backends.TRITON:
            queries, keys, values = (x.contiguous() for x in (queries, keys, values))
        if use.is_last:
            self._lent.pop(index, None)
        elif use.is_first:
            # The next piece of a prefill graph may reuse their memory.
            self._lent[index] = (keys, values) if is_decode else (keys.clone(), values.clone())
        if use.is_first and (buffer := self.score_buffer):
            # A prefill graph pads the hidden states, but not the queries.
            buffer.add(index, self._inputs.pop()[: len(queries)], queries, keys, values, scale)
        if self.scanner and self.is_scanning and not pages.spec.window:
            kernels.write(pages, batch, keys, values)
            return self.scanner.attend(index, pages, batch, queries, scale)
        writes = use.is_first if is_decode else use.is_last
        if is_decode or not (pages.spec.is_chunked and pages.spec.window):
            return kernels.write_and_attend(
                pages, batch, self.mode, queries, keys, values, scale, rows.sink_logits, writes
            )
        out = queries.new_empty(*queries.shape[:2], pages.spec.value_dim)
        for piece, tokens in pieces_of(batch, *self._sizes, pages.spec.window):
            new = queries[tokens], keys[tokens], values[tokens]
            out[tokens] = kernels.write_and_attend(
                pages, piece, self.mode, *new, scale, rows.sink_logits
            )
        return out
