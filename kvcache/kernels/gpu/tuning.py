"""How attention is launched for each shape, from `tuning.json`.

The file has a table named "default". A GPU's own table overrides the entries that would spill
registers there, and those that `scripts/gpu-check` has tuned.
"""

import functools
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, MAX_HEAD_DIM

TABLES = Path(__file__).with_name("tuning.json")
DEFAULT = "default"
ROUTES = ("int8", "mixed", "float")
# The columns of one product on the tensor cores.
STEP_ROWS = 8
HEAD_SIZES = (64, 128, 256, 512, MAX_HEAD_DIM)


@dataclass(frozen=True)
class Config:
    """One program's shape.

    Attributes:
        route: whether codes are multiplied as "int8" or as "float". "mixed" is int8 for the keys.
        rows: the query rows per program.
        tokens: the tokens per tile, at most a page.
        stages: the depth of Triton's pipeline, which spends half of it on the page ids.
        programs: how many each multiprocessor should get.
        axis: that of the tokens in a tile's logits. See `products`.
    """

    route: str
    rows: int
    warps: int
    tokens: int
    stages: int
    programs: int
    axis: int = 0

    def fitted_to(self, spec: LayerSpec) -> "Config":
        """A lone warp with a block of rows has no registers left for extra terms of the logits."""
        keys = spec.format.keys
        has_terms = spec.softcap or keys.affine or (spec.transform.drift and keys.bits < 4)
        is_full = self.warps == 1 and self.rows > STEP_ROWS and spec.dim > HEAD_SIZES[0]
        return replace(self, tokens=min(self.tokens, 32)) if has_terms and is_full else self


def key_of(spec: LayerSpec, count: int, group: int) -> str:
    """The entry for sequences with `count` new tokens: "bits/head size/kind"."""
    bits = max(spec.format.keys.bits, spec.format.values.bits)
    size = next(size for size in HEAD_SIZES if max(spec.dim, spec.value_dim) <= size)
    if count > MAX_DECODE_TOKENS:
        return f"{bits}/{size}/prefill"
    return f"{bits}/{size}/{'step' if count * group <= STEP_ROWS else 'block'}"


@functools.cache
def tables() -> dict[str, dict[str, Config]]:
    stored = json.loads(TABLES.read_text(encoding="utf-8"))
    return {
        chip: {key: Config(**fields) for key, fields in table.items()}
        for chip, table in stored.items()
    }


def config_for(chip: str, key: str) -> Config:
    return tables().get(chip, {}).get(key) or tables()[DEFAULT][key]


def chip_of(device: torch.device) -> str:
    """The name of a device's table, such as "sm_90"."""
    if device.type != "cuda":
        return DEFAULT
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def store(chip: str, changes: dict[str, Config]) -> None:
    """Rewrites the file, with one entry on each line."""
    parts = []
    for name, table in (tables() | {chip: tables().get(chip, {}) | changes}).items():
        lines = [f'    "{key}": {json.dumps(asdict(config))}' for key, config in table.items()]
        parts.append(f'  "{name}": {{\n' + ",\n".join(lines) + "\n  }")
    TABLES.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
    tables.cache_clear()
