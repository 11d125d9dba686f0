"""The scan from pinned host memory: the CUDA gathers against indexing, and each stage's time."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.core import timing
from bench.core.graphs import Step
from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels.operators import GROUP, HEAD_DIM, KV_HEADS
from bench.scan.plans import CHANNEL_BITS
from kvcache import kernels
from kvcache.kernels import gather
from kvcache.kernels.scan import reference_scores
from kvcache.quantization import planes
from kvcache.sparse.basis import water_fill
from kvcache.sparse.memory import HostMemory

KEYS = 512


def compare(stage: Stage) -> Iterator[Row]:
    if not stage.is_rehearsal and not gather.has_cupy():
        yield {"kernel": "all", "unavailable": "CuPy is not installed"}
        return
    heads, dim, tokens = stage.pick((KV_HEADS, HEAD_DIM, 1 << 20), (1, 16, 1024))
    store, rows = _filled(stage, heads, dim, tokens)
    queries, variances = torch.randn(heads, GROUP, dim), torch.randn(heads, dim).exp()
    widths: list[int] = stage.pick([56, 136, round(dim * CHANNEL_BITS)], [8])
    for bits in stage.in_time(widths):
        depths = water_fill(queries, variances, bits)
        scan = partial(kernels.scan, store, queries, depths, bits, range(tokens), KEYS)
        chosen = scan()
        # Every segment holds the same keys.
        scores = reference_scores(store[:1], queries, depths)[..., : min(tokens, planes.SEGMENT)]
        ranked = scores.repeat(1, 1, len(store)).topk(KEYS).values
        found = scores.gather(2, chosen.long() % planes.SEGMENT).sort(descending=True).values
        on_host = (chosen.flatten(1).cpu(), torch.arange(heads, device="cpu")[:, None])
        is_fetched = torch.equal(gather.gather_rows(rows, chosen.flatten(1)).cpu(), rows[on_host])
        steps: dict[str, Step] = {
            "gather planes": partial(gather.gather_planes, store, depths, bits),
            "gather, scan and top-k": scan,
            "gather rows and attend": partial(kernels.attend_chosen, rows, queries, chosen, 0.1),
        }
        ok = is_fetched and torch.allclose(found, ranked, atol=1e-2)
        graphs = {name: stage.graph_of([step]) for name, step in steps.items()}
        for name, times in stage.microseconds(graphs, 3).items():
            yield {"bits": bits, "kernel": name, "microseconds": timing.spread(times), "ok": ok}


def _filled(stage: Stage, heads: int, dim: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Synthetic planes and rows, pinned piece by piece as a real store's are."""
    sizes = (planes.store_bytes(tokens, heads, dim), tokens * heads * 2 * dim * 2)
    with torch.device("cpu"):
        regions = HostMemory(is_pinned=not stage.is_rehearsal).reserve(2, max(sizes))
        for region, size in zip(regions, sizes, strict=True):
            region.grow(size // 2)
            region.grow(size)
        store = regions[0].data[: sizes[0]].view(-1, heads, dim, planes.RECORD_BYTES)
        rows = regions[1].data[: sizes[1]].view(torch.bfloat16).view(tokens, heads, 2, dim)
        some = torch.randn(min(tokens, planes.SEGMENT), heads, 2, dim)
        planes.put(store, 0, some[:, :, 0])
        store[1:] = store[0]
        rows.view(-1, *some.shape).copy_(some)
    # The regions must outlive their views, or the memory would be unpinned.
    vars(store)["regions"] = regions
    return store, rows
