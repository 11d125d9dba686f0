"""Reads a document in chunks, outside SGLang's batches and its pool."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from accel.sglang.alone import run_alone
from accel.sglang.layers import RankLayers
from accel.sglang.rows import output_of, rows_of
from kvcache.documents.readings import Reading
from kvcache.documents.rows import DocumentWriter
from kvcache.store import KVStore

# Running requests wait for one chunk at a time.
CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 1024, 4096


def read(
    model: Any,
    layers: RankLayers,
    readings: Sequence[Reading],
    writer: DocumentWriter,
    is_first: bool,
) -> Iterator[None]:
    """Yields after each chunk. A prompt's first part goes through no adapters."""
    size = CPU_CHUNK_TOKENS if layers.device.type == "cpu" else GPU_CHUNK_TOKENS
    for ids, skipped in readings:
        backend = _Backend(layers, writer, not is_first)
        writer.begin(skipped)
        tokens = torch.tensor([ids, range(len(ids))], device=layers.device)
        for chunk, positions in (part.contiguous() for part in tokens.split(size, 1)):
            backend.store.begin([len(chunk)], "prefill")
            with torch.no_grad():
                run_alone(model, backend, chunk, positions)
            backend.store.commit()
            yield


class _Backend(AttentionBackend):
    def __init__(self, layers: RankLayers, writer: DocumentWriter, is_document: bool) -> None:
        self.store, self._uses = KVStore(layers.specs, layers.device), layers.uses
        self._writer, self.reads_a_document = writer, is_document
        # The K and V of layers whose pages later layers read too.
        self._lent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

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
        """As `rows_of` takes them."""
        use = self._uses[layer]
        spec = self.store.specs[use.layer]
        queries, new, sink_logits = rows_of(q, k, v, layer, spec, use, save_kv_cache, options)
        if new:
            self._writer.add(use.layer, *new)
        keys, values = (x.contiguous() for x in new or self._lent.pop(use.layer))
        if not use.is_last:
            self._lent[use.layer] = keys.clone(), values.clone()
        rows = (queries.contiguous(), keys, values, layer.scaling, sink_logits, use.is_last)
        return output_of(self.store.attend(use.layer, *rows), layer)
