"""One eviction's selection and compaction under CUDA graphs, beside PyTorch's top-k."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.core import timing
from bench.core.graphs import Step
from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels import operators
from kvcache.eviction.rule import EVICT_EVERY
from kvcache.kernels import compact, select
from kvcache.layer import LayerSpec
from kvcache.store import KVStore

LAYERS, WINDOW = 36, 128


def compare(stage: Stage) -> Iterator[Row]:
    layers, heads, dim = stage.pick((LAYERS, operators.KV_HEADS, operators.HEAD_DIM), (1, 1, 32))
    fmt = operators.format_of("int4")
    for survivors in stage.in_time(stage.pick([2048, 32768], [EVICT_EVERY])):
        store = KVStore([LayerSpec(heads, dim, fmt)], stage.device)
        store.begin([fmt.sinks + survivors + EVICT_EVERY + WINDOW], "prefill")
        store.commit()
        store.begin([0], "decode")
        priorities = torch.randn(layers, heads, survivors + EVICT_EVERY)
        order, kept = select(priorities, survivors)
        layer, batch = store.operands(0)
        steps: dict[str, Step] = {
            "torch.topk, all layers": partial(priorities.topk, survivors, sorted=False),
            "select, all layers": partial(select, priorities, survivors),
            "compact, one int4 layer": partial(compact, layer, batch, order[0], kept[0], WINDOW),
        }
        graphs = {name: stage.graph_of([step]) for name, step in steps.items()}
        for name, times in stage.microseconds(graphs, 5).items():
            yield {"survivors": survivors, "kernel": name, "microseconds": timing.spread(times)}
