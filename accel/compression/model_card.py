"""The model card of a packed checkpoint or an export.

A card is published, so it takes from a manifest only numbers, the names of options and a hub id:
never a path, nor the name of a data file.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCard, ModelCardData

from accel.compression.weights.text import HELD_OUT_TOKENS
from accel.config.export import ENGINES, SGLANG, TRANSFORMERS, VLLM
from accel.data.prompts import PROBE_TOKENS
from accel.io.checkpoint import Checkpoint
from accel.io.licences import CARD, Licence
from accel.io.packing_config import RUINOUS_KL, PackingConfig
from accel.io.shards import Shards
from accel.utils.units import size
from accel.version import __version__

# A manifest's name for the text that stands in for a user's data.
OWN_TEXT = "the model's own text"
# And for that data, where its file must not be named.
GIVEN_TEXT = "given text"
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_ID = re.compile(rf"({_WORD.pattern}/)?{_WORD.pattern}", re.ASCII)
PART_LABELS = {
    "kv": "the KV cache",
    "evict": "eviction",
    "scan": "the key scan",
    "draft": "drafts",
    "early_exit": "early exit, which changes the output",
}
_INCOMPLETE = "Its terms could not all be read, so look them up before you use this model."
_SIGNED = (
    "Some scales are negative. Leave `VLLM_MARLIN_INPUT_DTYPE` unset: vLLM's 8-bit activations "
    "may misread them."
)
_FACTORS = "{matrices} matrices are two factors each, at ranks {least_rank} to {most_rank}"
_PYTHON = """```python
{}
from transformers import {}AutoTokenizer

model = {}
tokenizer = AutoTokenizer.from_pretrained(MODEL)
```"""
_WITH_ACCEL = (
    f"It needs accel {__version__} or later, installed from its source.",
    _PYTHON.format("import accel", "", "accel.load(MODEL)"),
    '```sh\naccel generate MODEL "Hello"\n```',
)
_WITHOUT_ACCEL = {
    TRANSFORMERS: _PYTHON.format(
        "# pip install compressed-tensors",
        "AutoModelForCausalLM, ",
        "AutoModelForCausalLM.from_pretrained(MODEL)",
    ),
    SGLANG: "```sh\npython -m sglang.launch_server --model-path MODEL\n```",
    VLLM: "```sh\nvllm serve MODEL\n```",
}


class Exported(NamedTuple):
    """`layers` counts the matrices in each scheme, or in a dtype."""

    layers: Mapping[str, int]
    dtype: str
    is_quantized: bool
    engines: Sequence[str] = ENGINES


def documents_for(
    folder: Path,
    manifest: Mapping[str, Any],
    packing: PackingConfig,
    licence: Licence,
    exported: Exported | None = None,
) -> dict[str, bytes]:
    """The card and the licence files of the tensors in `folder`. `manifest` may be empty."""
    base, parts = manifest.get("base", {}), manifest.get("parts", {})
    record, name = parts.get("packed", {}), hub_id_of(manifest)
    tags = ["accel", *([packing.weights] if packing.weights else [])]
    data = ModelCardData(
        base_model=name,
        base_model_relation="quantized" if name else None,
        library_name="transformers" if exported else None,
        pipeline_tag="text-generation",
        tags=tags + ["compressed-tensors"] * bool(exported and exported.is_quantized),
        **licence.fields,
    )
    stored = Shards(Checkpoint("", folder).weight_files()).nbytes
    source = record.get("source_bytes")
    share = f", {stored / source:.0%} of the base model's {size(source)}" if _count(source) else ""
    facts = {
        "Base model": _base(name, base),
        "Settings": _settings(record.get("settings")),
        "Calibration": _calibration(record.get("calibration")),
        "Low rank": _FACTORS.format(**counts) if (counts := packing.factor_counts()) else "",
        "Distillation": _distillation(record.get("distillation")),
        "Size": size(stored) + share,
    }
    if exported:
        facts["Matrices of the layers"] = ", ".join(
            f"{n} in {x}" for x, n in exported.layers.items()
        )
        facts["Embedding and head"] = f"The packed values, rounded to {exported.dtype}"
        if packing.modules[packing.head_name].exact:
            facts["Embedding and head"] += ". The embedding takes the packed head's place."
    elif others := [label for part, label in PART_LABELS.items() if part in parts]:
        facts["Also has settings for"] = ", ".join(others)
        if parts.get("draft", {}).get("text", {}).get("source", OWN_TEXT) != OWN_TEXT:
            facts["N-gram table"] = f"Counted on {GIVEN_TEXT}, whose phrases can be read from it"
    usage = [_WITHOUT_ACCEL[x] for x in exported.engines] if exported else [*_WITH_ACCEL]
    if exported and VLLM in exported.engines and any(x.startswith("W") for x in exported.layers):
        usage.append(_SIGNED)
    blocks = (
        f"---\n{data.to_yaml()}\n---",
        f"# {_escaped(name.rpartition('/')[2]) if name else 'A language model'}, {packing}",
        f"Compressed with accel {__version__}." + " It runs without accel." * bool(exported),
        _table(("", ""), *((label, text) for label, text in facts.items() if text)),
        "## Quality",
        *_quality(packing, record, bool(exported)),
        "## How to load it",
        "`MODEL` is this repository's id, or its folder.",
        *usage,
        "## Licence",
        _terms(licence),
    )
    return {CARD: str(ModelCard("\n\n".join(blocks) + "\n")).encode(), **licence.files}


def hub_id_of(manifest: Mapping[str, Any]) -> str | None:
    """The base model's, if it came from the hub."""
    base = manifest.get("base", {})
    return base["id"] if _word(base.get("revision")) and _HUB_ID.fullmatch(base["id"]) else None


def _base(name: str | None, base: Mapping[str, Any]) -> str:
    if not name:
        return "A local checkpoint"
    subfolder = f", in {_escaped(str(base['subfolder']))}" if base.get("subfolder") else ""
    return f"`{name}` at `{base['revision'][:12]}`{subfolder}"


def _settings(settings: Any) -> str:
    pairs = settings.items() if isinstance(settings, dict) else ()
    return ", ".join(f"`{key}={value}`" for key, value in pairs if _word(key) and _word(str(value)))


def _calibration(entry: Any) -> str:
    if not isinstance(entry, dict) or not _count(entry.get("tokens")):
        return "None"
    return f"{entry['tokens']:,} tokens of {_text(entry.get('source'))}"


def _distillation(entry: Any) -> str:
    if not isinstance(entry, dict):
        return ""
    if entry.get("trained") not in ("weights", "scales") or not _count(entry.get("tokens")):
        return "Tried, but the weights stayed as they were"
    return (
        f"QAD from the base model trained the {entry['trained']}, on {entry['tokens']:,} tokens "
        f"of {_text(entry.get('source'))}"
    )


def _text(source: Any) -> str:
    if source == OWN_TEXT:
        return "text that the model wrote"
    return "text that its publisher chose (or the model wrote, where that ran short)"


def _quality(packing: PackingConfig, record: Mapping[str, Any], is_export: bool) -> Iterator[str]:
    scores = {
        key: packing.kl[key] for key in ("all", *map(str, packing.widths)) if key in packing.kl
    }
    if not scores:
        yield "No KL was measured."
        return
    text = f"accel's built-in probe, a passage of at most {PROBE_TOKENS} tokens"
    if packing.has_layers and isinstance(calibration := record.get("calibration"), dict):
        source = _text(calibration.get("source"))
        text = f"about {HELD_OUT_TOKENS:,} tokens of {source}, held out of calibration"
    when = ", before the export" * is_export
    yield (
        "The mean KL divergence from the base model's next-token distribution, in nats. It was "
        f"measured with 16-bit activations{when}, on {text}. Other text may give a higher one."
    )
    rows = (
        (
            str(packing) if key == "all" else f"`weight_bits={key}`",
            f"{kl:.4f}" + ", which ruins the model" * (kl >= RUINOUS_KL),
        )
        for key, kl in scores.items()
    )
    yield _table(("Weights", "KL"), *rows)


def _terms(licence: Licence) -> str:
    named = licence.fields.get("license_name") or licence.fields.get("license")
    names = ", ".join(map(_escaped, named if isinstance(named, list) else [named or ""]))
    stated = "The base model's licence applies" + (f": {names}." if names else ".")
    links = ", ".join(f"[{_escaped(name)}]({name})" for name in licence.files)
    copied = f"Copied from it: {links}." if links else "No licence file came with it."
    return " ".join((stated, copied, *[_INCOMPLETE] * (not licence.is_whole)))


def _table(headings: Sequence[str], *rows: Sequence[str]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """Markdown that shows the text as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", " ".join(text.split()))


def _word(value: Any) -> bool:
    return isinstance(value, str) and bool(_WORD.fullmatch(value))


def _count(value: Any) -> bool:
    return type(value) is int and value > 0
