"""`accel doctor MODEL`: what a model gets, from its config alone."""

import re
from collections.abc import Iterator
from typing import Any

from accel.cli.doctor import ABSENT, WORKS, Finding
from accel.config.kv import KVSettings
from accel.errors import AccelError
from accel.hf.trial import try_host
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.third_party import is_mxfp4
from accel.probe.anatomy import Anatomy
from accel.probe.configs import fixed_rope_length, text_config
from accel.probe.model_spec import AttentionSpec, ModelSpec
from accel.resolve import bundle_folder
from accel.runtime import kv_specs, scanning
from accel.utils.units import as_ranges, size
from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.store import held_bytes

FORMATS = ("int8", "int4", "int2")
# The length at which the whole cache is sized, if the context allows it.
TOKENS = 32768


def examine_model(source: str, **hub: Any) -> list[Finding]:
    """Raises the error that `accel.load` would, if the model is not supported."""
    folder = bundle_folder(source, **hub)
    if folder and not (folder / "config.json").exists():
        checkpoint = Bundle.open(folder).find_base_config(hub.get("token"))
    else:
        checkpoint = Checkpoint.find_config(source, **hub)
    anatomy, body = checkpoint.anatomy, getattr(checkpoint.config, "quantization_config", None)
    summary = (
        f"{checkpoint.name}: {anatomy.spec.model_type}, context of {anatomy.spec.context:,} tokens"
    )
    return [
        Finding("model", WORKS, summary),
        *_layers(anatomy),
        *_cache_sizes(anatomy.spec),
        *features(anatomy, is_quantized=bool(body) and not is_mxfp4(body)),
    ]


def features(anatomy: Anatomy, is_quantized: bool = False) -> Iterator[Finding]:
    def finding(part: str, obstacle: str | None, detail: str = "") -> Finding:
        return Finding(part, ABSENT if obstacle else WORKS, obstacle or detail)

    spec, fusions = anatomy.spec, try_host(anatomy).fusions
    try:
        spec.full_attention("evict")
        yield finding("eviction", None, f"in {spec.windows.count(None)} full-attention layers")
    except AccelError as error:
        yield finding("eviction", str(error))
    yield finding("key scan", scanning.unsupported_reason(spec))

    limits = ["" if anatomy.follows_positions else "a batch is verified row by row"]
    if anatomy.recurrent or not anatomy.follows_positions:
        limits.append("chains, and no trees")
    if length := fixed_rope_length(anatomy.config):
        limits.append(f"up to {length:,} tokens, where its RoPE changes")
    yield finding("lookup drafts", None, "; ".join(filter(None, limits)))
    has_tables = {anatomy.head, anatomy.embedding} <= anatomy.matrices.keys()
    odd_head = None if has_tables else "the model computes with its head's weight itself"
    yield finding(
        "block drafter", odd_head if anatomy.blocks else "it has no single list of layers"
    )
    quantized = "the checkpoint is quantized already" if is_quantized else None
    yield finding("packed weights", odd_head or quantized, "experts too" * bool(anatomy.experts))
    yield finding("packed head", odd_head)

    depth = text_config(anatomy.config).num_hidden_layers
    unfused = None if fusions.layers else "its layers run their stock forward, on accel's kernels"
    yield finding("fused layers", unfused, f"{len(fusions.layers)} of {depth}")
    if text_config(anatomy.config) is not anatomy.config:
        yield finding("images", "only the text model runs")


def _layers(anatomy: Anatomy) -> Iterator[Finding]:
    kinds: dict[tuple[str, str], list[str]] = {}
    for use in anatomy.uses:
        layer = anatomy.spec.layers[use.layer]
        kind = _described(layer) if use.is_first else "read another layer's K and V, and store none"
        kinds.setdefault(("quantized" if use.is_first else "shared", kind), []).append(use.module)
    if anatomy.recurrent:
        state = (
            f"recurrent, with a state of {size(anatomy.spec.state_bytes)} for each sequence in all"
        )
        kinds["exact", state] = list(anatomy.recurrent)
    for (state, kind), names in kinds.items():
        numbers = {int(match[1]) for name in names if (match := re.search(r"\.(\d+)\b", name))}
        yield Finding(f"layers {as_ranges(sorted(numbers))}", state, kind)


def _described(layer: AttentionSpec) -> str:
    dims = f"{layer.head_dim}" + f" (values {layer.value_dim})" * (
        layer.value_dim != layer.head_dim
    )
    rows = (
        f"a latent of {layer.head_dim}"
        if layer.is_latent
        else f"{layer.kv_heads} KV heads of {dims}"
    )
    window = f"{'chunks' if layer.is_chunked else 'a sliding window'} of {layer.window}"
    traits = [
        window if layer.window else "full attention",
        f"{layer.query_heads} query heads",
        rows,
    ]
    traits += ["learned sinks"] * layer.has_sinks + ["a soft cap"] * bool(layer.softcap)
    return ", ".join(traits)


def _cache_sizes(spec: ModelSpec) -> Iterator[Finding]:
    """A token's bytes are those that stay: a window's are reused."""
    tokens = min(TOKENS, spec.context)
    whole = spec.bfloat16_bytes(tokens)
    each = sum(2 * layer.channels for layer in spec.layers if not layer.window)
    yield Finding(
        "bfloat16 cache", "", f"{each:,} bytes per token; {size(whole)} at {tokens:,} tokens"
    )
    for kv in FORMATS:
        specs = kv_specs.exact_specs(spec, kv_specs.format_for(KVSettings.resolve({"kv": kv})))
        each = sum(x.page_bytes for x in specs if not x.window) // PAGE_TOKENS
        held = held_bytes(specs, tokens) + spec.state_bytes
        detail = (
            f"{each:,} bytes per token; {size(held)} at {tokens:,} tokens, {whole / held:.1f}× less"
        )
        yield Finding(f"{kv} cache", WORKS, detail)
