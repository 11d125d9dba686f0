"""What the compiler makes of the attention loop for an H100. This needs no GPU."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.core.results import Row
from bench.gpu import compiling, shipped
from bench.gpu.stage import Stage
from kvcache.kernels.gpu import tuning
from kvcache.kernels.gpu.tuning import Config
from kvcache.layer import LayerSpec

HOPPER, WARP_THREADS = 90, 32
KEYS = ["4/128/step", "2/128/step", "8/128/step", "4/128/block", "2/128/block"]


def report(stage: Stage) -> Iterator[Row]:
    for key in KEYS:
        config = tuning.config_for(f"sm_{HOPPER}", key)
        for route in tuning.ROUTES:
            yield describe(key, replace(config, route=route))
        yield describe(key, config, has_drift=True)


def describe(key: str, config: Config, has_drift: bool = False) -> Row:
    """The loop over packed pages. A value is one channel of one token's key or value."""
    fmt, dim, count = shipped.parse(key)
    traits: dict[str, Any] = {"transform": shipped.drifting(dim)} if has_drift else {}
    config = config.fitted_to(LayerSpec(shipped.HEADS, dim, fmt, **traits))
    launch = shipped.decode_step(fmt, dim, count, config, **traits)["attend_in_splits"]
    binary = compiling.compile_for(launch, HOPPER)
    # The residual window's loop is the one that multiplies in bfloat16.
    loop = min(
        (loop for loop in binary.loops() if any("BF16" not in name for name in _products(loop))),
        key=Counter.total,
    )
    threads = WARP_THREADS * config.warps * -(-count * shipped.GROUP // config.rows)
    loads = [f"{n}×{name}" for name, n in loop.items() if name.startswith(("LDG.", "LDGSTS"))]
    return {
        "entry": key,
        "route": config.route,
        "drift": "yes" if has_drift else "no",
        "instructions_per_value": loop.total() * threads / (2 * config.tokens * dim),
        "tensor_cores": " ".join(_products(loop)),
        "loads": " ".join(loads),
        "registers": binary.registers,
        "shared_bytes": binary.shared_bytes,
        "spilled_bytes": binary.local_bytes,
    }


def _products(loop: Counter[str]) -> list[str]:
    return [name for name in loop if "MMA" in name]
