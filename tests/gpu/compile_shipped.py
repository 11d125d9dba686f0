"""Usage: python -m tests.gpu.compile_shipped CAPABILITY. Prints each launch's fault, as JSON.

It has a process of its own, because one that interprets kernels cannot compile them.
"""

import itertools
import json
import sys

import torch

from accel.config.kv import KVSettings
from accel.runtime.kv_specs import format_for
from bench.gpu import compiling, shipped
from kvcache.kernels import Rotary
from kvcache.kernels.gpu import eviction, paths, scanning, tuning
from kvcache.kernels.gpu.launches import NewRows, prepare
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import exact_format
from tests.gpu.compile_packed import packed_launches

OTHER_FORMATS = [{"kv": "kv4-rl"}, {"kv": "k8v4"}, {"kv": "int2", "kv_transform": "oscar"}]


def launches(chip):
    for key in tuning.tables()[tuning.DEFAULT]:
        fmt, dim, count = shipped.parse(key)
        step = shipped.decode_step(fmt, dim, count, tuning.config_for(chip, key))
        # The other kernels do not depend on the entry's configuration.
        has_all = key in (
            "2/64/step",
            "4/128/step",
            "4/128/block",
            "4/128/prefill",
            "8/256/step",
            "16/128/step",
            "4/512/step",
            "4/576/step",
        )
        yield from (
            (f"{key} {n}", x) for n, x in step.items() if has_all or n == "attend_in_splits"
        )
    for options, count in itertools.product(OTHER_FORMATS, shipped.TOKENS_OF_KIND.values()):
        fmt = format_for(KVSettings.resolve(options))
        config = tuning.config_for(chip, tuning.key_of(LayerSpec(8, 128, fmt), count, 4))
        step = shipped.decode_step(fmt, 128, count, config, sequences=256)
        yield from ((f"{options} {count} {name}", launch) for name, launch in step.items())
    yield from variant_launches(chip)
    yield from packed_launches()
    yield from eviction_launches()
    yield from scan_launches()


def variant_launches(chip):
    drifting = shipped.drifting(128)
    variants = {
        "drift": ("4/128/step", {"transform": drifting}),
        "drifting block": ("2/128/block", {"transform": drifting}),
        "softcap": ("4/256/step", {"softcap": 50.0, "window": 4096}),
        "chunks": ("4/128/step", {"window": 8192, "is_chunked": True}),
        "narrow values": ("4/256/step", {"value_dim": 128}),
        "drifting INT4 block": ("4/128/block", {"transform": drifting}),
        "drifting wide block": ("4/256/block", {"transform": shipped.drifting(256)}),
        "capped block": ("4/128/block", {"softcap": 50.0, "window": 4096}),
        "sliding block": ("4/128/block", {"window": 4096}),
        "drifting prefill": ("4/128/prefill", {"transform": drifting}),
        "learned sinks": ("4/64/step", {"has_sinks": True, "window": 128}),
        "one head": ("4/64/step", {"heads": 1, "group": 1}),
        "direct pointers": ("4/128/step", {"in_graph": False}),
        "direct block": ("4/128/block", {"in_graph": False}),
    }
    for name, (key, traits) in variants.items():
        step = shipped.decode_step(*shipped.parse(key), tuning.config_for(chip, key), **traits)
        yield from ((f"{name} {kernel}", launch) for kernel, launch in step.items())
    for key in ("16/128/step", "16/128/prefill"):
        half = (exact_format(torch.float16), *shipped.parse(key)[1:])
        step = shipped.decode_step(*half, tuning.config_for(chip, key))
        yield from ((f"float16 {key} {kernel}", launch) for kernel, launch in step.items())

    layer, batch = shipped.operands(*shipped.parse("4/128/prefill"), sequences=1)
    x = torch.empty(512, 8, 128, dtype=torch.bfloat16, device=shipped.META)
    rope = Rotary(x[:, 0], x[:, 0])
    for name, rows in (
        ("write", (None, x, x)),
        ("RoPE", (x, x, None, rope)),
        ("both", (x, x, x, rope)),
    ):
        yield f"{name} alone", prepare(layer, batch, NewRows(*rows))


def eviction_launches():
    priorities = torch.empty(36, 8, 4096, device=shipped.META)
    order = priorities.int()
    yield "select", eviction.plan_select(priorities, 4000, 0.0, order, order[..., 0].contiguous())
    for kv, dim in (("exact", 256), ("int4", 128), ("kv4-rl", 80)):
        layer, batch = shipped.operands(
            format_for(KVSettings.resolve({"kv": kv})), dim, 1, sequences=1
        )
        own = eviction.plan_compact(layer, batch, order[0], order[0, :, 0], 128, True)
        yield from ((f"{kv} compaction {index}", launch) for index, launch in enumerate(own))
        own = paths.plan([(layer, batch)], order.new_empty(1, 32))
        yield from ((f"{kv} paths {index}", launch) for index, launch in enumerate(own))
        cuts = [(4096, 4000, 128)]
        together = eviction.plan_compact_together([layer], batch, order[None, :1], cuts)
        yield from ((f"{kv} pooled compaction {index}", x) for index, x in enumerate(together))


def scan_launches():
    for group, dim in ((1, 64), (4, 128), (7, 128), (16, 256)):
        queries = torch.empty(8, group, dim, device=shipped.META)
        channels, scores = queries[:, 0], queries.new_empty(8, group, 1 << 20)
        runs = queries.new_empty(128, 8, 57344, dtype=torch.uint8)
        yield f"scan {group}", scanning.plan(runs, channels.int(), channels.byte(), queries, scores)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    named = launches(f"sm_{capability}")
    json.dump(
        {name: compiling.unfit_reason(launch, capability) for name, launch in named}, sys.stdout
    )
