"""Each self-check compares operators with their references and returns the worst relative error."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kvcache import kernels
from kvcache.kernels.gather import gather_rows
from kvcache.kernels.scan import reference_scores
from kvcache.layer import LayerSpec, Mode, addresses_of
from kvcache.quantization import planes
from kvcache.quantization.basis import Basis, Drift, Transform
from kvcache.sparse.basis import water_fill
from kvcache.store import KVStore
from quant import native
from quant.kernels import RMSNorm
from quant.kernels.check import seeded_normal, worst_error
from quant.transforms import signed_hadamard

# The ancestors of a tree of drafts, and a path in it whose rows have to move.
TREE, PATH = (0, 1, 3, 1, 9, 9, 41, 1), (0, 3, 5, 6)
# A prefill longer than the residual window, one with wide tiles, that tree, and a decode step.
PASSES: tuple[tuple[Mode, int], ...] = (
    ("prefill", 256),
    ("prefill", 40),
    ("decode", len(TREE)),
    ("decode", 1),
)


def small_spec(spec: LayerSpec) -> LayerSpec:
    """A spec that uses the same kernels, with short windows and an empty transform."""
    fmt = replace(
        spec.format, sinks=min(spec.format.sinks, 16), recent=min(spec.format.recent, 128)
    )
    # No prefill of `PASSES` may cross the end of a chunk.
    window = spec.window and (PASSES[0][1] if spec.is_chunked else min(spec.window, 200))
    drift = spec.transform.drift and Drift(torch.empty(0), 1)
    return replace(spec, format=fmt, transform=Transform(drift=drift), window=window)


def attention_error(spec: LayerSpec, group: int, dtype: torch.dtype, device: torch.device) -> float:
    """Checks RoPE, write and attention on a `small_spec`, with `group` query heads per KV head."""
    normal = seeded_normal(device)
    if spec.format.values.has_codes:
        on_keys, on_values = (
            Basis.of(0.1 * normal(spec.heads, dim), signed_hadamard(dim, device)[None])
            for dim in (spec.dim, spec.value_dim)
        )
        drift = spec.transform.drift and Drift(normal(4, spec.heads, spec.dim) / 2, 1)
        spec = replace(spec, transform=Transform(on_keys, on_values, drift=drift))
    shapes = ((group * spec.heads, spec.dim), (spec.heads, spec.dim), (spec.heads, spec.value_dim))
    angles = normal(PASSES[0][1], spec.dim // 2).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    norm = RMSNorm((1 + normal(spec.dim) / 10).to(dtype), 1e-6)

    ours, plain = KVStore([spec], device), KVStore([spec], device)
    errors: list[float] = []
    for mode, count in PASSES:
        queries, keys, values = (normal(count, *shape).to(dtype) for shape in shapes)
        rows, scale = (queries, keys, keys if spec.is_latent else values), spec.dim**-0.5
        rope = None if spec.is_latent else kernels.Rotary(cos[:count], sin[:count], norm, norm)
        rotated = (queries.clone(), keys.clone())
        trees = [TREE] if count == len(TREE) else None
        for store in (ours, plain):
            store.begin([count], mode, trees)
        layer, batch = ours.operands(0)
        if trees:
            # As a CUDA graph finds its pages.
            located = torch.tensor(addresses_of(layer, batch.table), device=device)
            batch = replace(batch, addresses=located)
        out = kernels.write_and_attend(layer, batch, mode, *rows, scale, rope=rope)
        with native.use_backend(native.REFERENCE):
            if rope:
                rope.apply_(*rotated)
            # It gets the rows as the kernel rotated them: another rounding would tip codes over.
            expected = plain.attend(0, *rows, scale)
        errors += map(worst_error, (out, queries, keys), (expected, *rotated))
        for store in (ours, plain):
            store.commit()
        if trees:
            ours.keep_paths([PATH])
            with native.use_backend(native.REFERENCE):
                plain.keep_paths([PATH])
    return max(errors)


def eviction_error(spec: LayerSpec, device: torch.device) -> float:
    """Checks selection and compaction."""
    normal, (candidates, count, tail) = seeded_normal(device), (128, 50, 64)
    filled, priorities = KVStore([spec], device), normal(spec.heads, candidates)
    filled.begin([length := spec.format.sinks + candidates + tail], "prefill")
    with native.use_backend(native.REFERENCE):
        filled.write(0, *(normal(length, spec.heads, dim) for dim in (spec.dim, spec.value_dim)))
    filled.commit()
    left = torch.arange(length - candidates + count, dtype=torch.int32, device=device)

    def run(is_pooled: bool) -> torch.Tensor:
        (store := copy.deepcopy(filled)).begin([0], "decode")
        (layer, batch), (order, kept) = store.operands(0), kernels.select(priorities, count)
        if is_pooled:
            cuts = [kernels.Cut(candidates, count, tail)]
            kernels.compact_together([layer], batch, order[None, None], cuts)
        else:
            kernels.compact(layer, batch, order, kept, tail)
        return kernels.read(layer, batch, left.repeat(spec.heads, 1), len(left) - tail // 2)

    return max(_against_reference(partial(run, is_pooled)) for is_pooled in (False, True))


def scan_error(spec: LayerSpec, group: int, bits: float, device: torch.device) -> float:
    """Checks the gathers from host memory and the scan's scores."""
    normal, (tokens, count) = seeded_normal(device), (512, 32)
    rows, queries = (
        normal(tokens, spec.heads, 2, spec.dim).cpu(),
        normal(spec.heads, group, spec.dim),
    )
    store = rows.new_zeros(1, spec.heads, spec.dim, planes.RECORD_BYTES, dtype=torch.uint8)
    planes.put(store, 0, rows[:, :, 0])
    if device.type == "cuda":
        store, rows = store.pin_memory(), rows.pin_memory()
    depths = water_fill(queries, torch.ones_like(queries[:, 0]), bits)
    chosen = kernels.scan(store, queries, depths, bits, range(tokens), count)
    scores = reference_scores(store, queries, depths)[..., :tokens]
    found = scores.gather(2, chosen.long()).sort(descending=True).values
    fetched, wanted = (gather_rows(rows, ids.flatten(1)) for ids in (chosen, chosen.cpu()))
    return max(worst_error(found, scores.topk(count).values), worst_error(fetched.cpu(), wanted))


def _against_reference(run: Callable[[], torch.Tensor]) -> float:
    with native.use_backend(native.REFERENCE):
        expected = run()
    return worst_error(run(), expected)
