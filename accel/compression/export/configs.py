"""An export's config.json, and its copies of the tokenizer's files and the generation config."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from accel.compression.export.plan import Plan, fused_name
from accel.io import public_files
from accel.io.checkpoint import Checkpoint
from accel.io.compressed_layers import METHOD
from accel.io.json_files import read_json, write_json

_GENERATION = "generation_config.json"
# The start of a name that differs between engines: all before the list of layers.
_PREFIX = re.compile(r"^.*?(?=\w+\.\d+\.)")


def write_configs(
    folder: Path, checkpoint: Checkpoint, plan: Plan, dense_modules: Iterable[str]
) -> None:
    config = public_files.without_places(read_json(checkpoint.folder / "config.json"))
    del config["quantization_config"]
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = plan.is_tied
        if plan.needs_bfloat16:
            part |= dict.fromkeys({"dtype", *part.keys() & {"torch_dtype"}}, "bfloat16")
    if plan.schemes:
        config["quantization_config"] = _quantization(plan, dense_modules)
    write_json(folder / "config.json", config)
    generation = [_GENERATION] * (checkpoint.folder / _GENERATION).exists()
    public_files.copy((*checkpoint.tokenizer_files(), *generation), checkpoint.folder, folder)


def _quantization(plan: Plan, dense_modules: Iterable[str]) -> dict[str, Any]:
    """The usual scheme targets every linear layer, and the others name their exceptions."""
    stacks = {name.split(".")[-2] for name in plan.stacks}
    experts = rf"re:.*\.({_any_of(stacks)})(\.\d+\..*)?$"
    has_experts = any(name in plan.schemes for name in plan.stacks)
    counts = Counter(plan.schemes.values())
    usual = plan.schemes[plan.stacks[0]] if has_experts else counts.most_common(1)[0][0]
    # Transformers gives all experts the first scheme whose pattern has that word.
    targets = {usual: ["Linear", *[experts] * (has_experts and len(counts) > 1)]}
    for scheme in sorted(counts.keys() - {usual}):
        own = [name for name in plan.linears if plan.schemes.get(name) == scheme]
        names = _with_fused([*own, *(str(plan.linears[name]) for name in own)])
        targets[scheme] = [rf"re:(.*\.)?({_any_of(_PREFIX.sub('', x) for x in names)})$"]

    anatomy = plan.anatomy
    dense = [name for name, module in plan.modules.items() if isinstance(module, nn.Linear)]
    ignored = {x for x in _with_fused([*dense_modules, *dense]) if not anatomy.is_idle(x)}
    packed = [name for name in plan.linears if name in plan.schemes]
    ignored -= _with_fused([*packed, *(str(plan.linears[name]) for name in packed)])
    # Servers have names of their own inside a vision tower.
    idle = [rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}(\..*)?$" for name in anatomy.idle]
    formats = {scheme.format for scheme in targets}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"targets": own, **scheme.as_config()}
            for index, (scheme, own) in enumerate(targets.items())
        },
        "ignore": [*sorted(ignored), *idle, *[experts] * bool(stacks and not has_experts)],
    }


def _with_fused(names: list[str]) -> set[str]:
    """Servers try a layer's own name, and then its class, before the names of its parts."""
    return {*names, *map(fused_name, names)}


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(names))))
