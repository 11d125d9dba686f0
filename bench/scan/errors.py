"""The error of attention's output on a model's real keys, against the bits read of each."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from accel.hf.model import runtime_of
from accel.hf.observed import ObservedTransformer
from accel.utils.progress import Progress
from bench.core import passages
from bench.core.candidates import Candidate, candidates, check_length
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.quality.needles import recall
from bench.scan import plans
from kvcache import kernels
from kvcache.calibration.moments import by_kv_head
from kvcache.calibration.observed import AttentionInputs
from kvcache.sparse import offload
from kvcache.sparse.basis import water_fill
from kvcache.sparse.index import SINKS, KeyIndex, Scan

QUERIES, QUERY_STRIDE = 16, 16
EXACT = "exact top-k"


@dataclass(frozen=True)
class ExactTopK(Candidate):
    def load(self) -> Any:
        model = super().load()
        runtime = runtime_of(model)
        runtime.scan = runtime.scan and replace(runtime.scan, method=plans.ExactIndex)
        return model


def on_model(
    source: str,
    scans: dict[str, Any],
    texts: dict[str, str],
    tokens: int,
    needles: int,
    progress: Progress,
) -> list[Section]:
    chosen = candidates([source], scans, ["exact"])
    sections = [attention_errors(chosen[0], texts, tokens, scans["scan_bits"], progress)]
    if needles:
        chosen.append(replace(ExactTopK(**vars(chosen[0])), name=EXACT))
        name, text = next(iter(texts.items()))
        sections.append(recall(chosen, name, text, tokens, needles, progress, is_varied=True))
    return sections


def attention_errors(
    candidate: Candidate,
    texts: dict[str, str],
    tokens: int,
    bits: Sequence[int],
    progress: Progress,
) -> Section:
    """Every layer sees the dense model's queries and keys. The basis is fitted to the sequence."""
    check_length(candidate.checkpoint, tokens)
    model, tokenizer = candidate.load(), candidate.checkpoint.require_tokenizer()
    runtime, observed = runtime_of(model), ObservedTransformer(model)
    assert runtime.scan
    scan = replace(runtime.scan, method=plans.PlannedIndex, bases=())
    found: defaultdict[tuple[str, float], list[tuple[float, float]]] = defaultdict(list)
    positions = range(tokens - 1, scan.keys, -QUERY_STRIDE)[:QUERIES][::-1]

    def measure(layer: int, seen: AttentionInputs) -> None:
        if runtime.specs[layer].window:
            return
        rows, scale = torch.stack((seen.keys, seen.values), 2), observed.layers[layer].scale
        grouped = seen.queries.unflatten(1, (rows.shape[1], -1))
        methods = list(_methods(scan, runtime.specs, layer, seen, bits))
        for position in positions:
            queries = grouped[position]
            every = torch.arange(position + 1, dtype=torch.int32).repeat(*queries.shape[:2], 1)
            dense = kernels.attend_chosen(rows, queries, every, scale)
            for name, index, plan, budget in methods:
                vars(index).update(plan=plan, bits=budget)
                chosen = index.choose(queries, position, partial(offload.keys_at, rows))
                sparse = kernels.attend_chosen(rows, queries, chosen, scale)
                error = float((sparse - dense).norm() / dense.norm())
                found[name, budget].append((getattr(index, "read", 0.0), error))

    for name, text in tracked(texts.items(), "Attention errors", progress):
        observed.observe(passages.cut(tokenizer, name, text, 1, tokens)[0], measure)
    table: list[Row] = []
    for (name, _), samples in found.items():
        bits_read, error = map(statistics.mean, zip(*samples, strict=True))
        table.append({"scan": name, "bits_read": bits_read or None, "error": error})
    title = f"Relative error of attention to {scan.keys} of {tokens:,} real keys"
    return Section("scan_errors", title, table)


def _methods(
    scan: Scan, specs: Any, layer: int, seen: AttentionInputs, bits: Sequence[int]
) -> Iterator[tuple[str, KeyIndex, plans.Plan | None, float]]:
    """Each scan to compare: its name, index, plan and budget in bits."""
    queries, keys = seen.queries, seen.keys
    raw = replace(scan, uses_pca=False).new_indexes(specs)[layer]
    principal = replace(scan, uses_pca=True).new_indexes(specs)[layer]
    ours, early = principal if scan.uses_pca else raw, slice(SINKS, len(keys) // 2)
    fixed = plans.double_sparsity(by_kv_head(queries[early], keys.shape[1]), keys[early])
    for name, index, plan in (
        ("Fathom", ours, water_fill),
        ("SparQ", raw, plans.sparq),
        ("SparQ, principal axes", principal, plans.sparq),
        ("Loki", principal, plans.loki),
        ("Double Sparsity", raw, fixed),
    ):
        yield from ((name, index, plan, budget) for budget in bits)
    yield "full 4-bit", ours, plans.loki, keys.shape[2] * plans.CHANNEL_BITS
    yield EXACT, replace(scan, method=plans.ExactIndex).new_indexes(specs)[layer], None, 0
