"""The settings that a benchmark compares: each source with each cache format."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from accel.compression.stages.eviction import EvictionPart
from accel.config.kv import EXACT
from accel.config.model import LoadOptions
from accel.config.schema import NONE, validate
from accel.errors import AccelError, warn
from accel.hf import loading
from accel.hf.generation import with_plain_generation
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import PackingConfig
from accel.resolve import Parts, locate, resolve
from accel.runtime.checks import check_settings
from bench.core import devices
from bench.core.rounding import round_plainly, rounded_copy
from quant.methods import WEIGHT_FORMATS

FLOAT32, BFLOAT16 = "transformers float32", "transformers bfloat16"
# The share of a GPU's free memory that float32 weights may take, beside their activations.
REFERENCE_SHARE = 0.75


@dataclass(frozen=True)
class Candidate:
    """`source` is the checkpoint to load, and `checkpoint` the dense model to compare it with.

    Plots group candidates by `kv` and `policy`.
    """

    name: str
    checkpoint: Checkpoint
    bundle: Bundle | None
    options: LoadOptions
    source: Checkpoint
    is_plainly_rounded: bool = False
    kv: str = EXACT
    policy: str | None = None
    device: torch.device = devices.CPU

    @property
    def dtype(self) -> torch.dtype | None:
        """On a GPU every engine runs in the model's 16-bit dtype, or else in bfloat16."""
        if self.device.type != "cuda":
            return None
        return torch.float16 if self.checkpoint.config.dtype is torch.float16 else torch.bfloat16

    def load(self) -> Any:
        devices.free_memory(self.device)
        options = self.options | {"device": self.device, "dtype": self.dtype, "draft": NONE}
        model = loading.load(self.source, self.bundle, validate(LoadOptions, options))
        if self.is_plainly_rounded:
            round_plainly(model, self.checkpoint)
        return with_plain_generation(model, self.source.tokenizer)


def load_peer(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device = devices.CPU
) -> Any:
    """The plain transformers model, with the same generation settings as a candidate."""
    model = checkpoint.load_plain(dtype, None if device.type == "cpu" else device)
    return with_plain_generation(model, checkpoint.tokenizer)


def peer_loaders(candidate: Candidate) -> dict[str, Callable[[], Any]]:
    """By name, transformers in each dtype that may be the fastest on the candidate's device."""
    dtypes = [candidate.dtype] if candidate.dtype else [torch.float32, torch.bfloat16]
    load = partial(load_peer, candidate.checkpoint, device=candidate.device)
    return {f"transformers {str(x).removeprefix('torch.')}": partial(load, x) for x in dtypes}


def load_reference(candidate: Candidate) -> Any:
    """Transformers in float32, which quality is measured against."""
    devices.free_memory(device := candidate.device)
    model = load_peer(candidate.checkpoint, torch.float32)
    if device.type == "cpu":
        return model
    if model.get_memory_footprint() < REFERENCE_SHARE * torch.cuda.mem_get_info(device)[0]:
        return model.to(device)
    warn("the float32 reference does not fit the GPU, so it runs on the CPU, which is slow")
    return model


def rrq_bits(checkpoint: Checkpoint) -> int:
    """0 without RRQ weights."""
    return (checkpoint.packing.weight_bits or 0) if checkpoint.packing else 0


def layer_width(checkpoint: Checkpoint) -> int | None:
    """The bits of a code in most of its layers' weights. None unless they are quantized."""
    if not (packing := checkpoint.packing) or not packing.weights:
        return None
    return WEIGHT_FORMATS[packing.weights].bits or packing.weight_bits


def candidates(
    sources: Sequence[str],
    given: Mapping[str, Any],
    defaults: Sequence[str] = (),
    with_plain_rounding: bool = False,
    device: torch.device = devices.CPU,
) -> list[Candidate]:
    """A candidate for each combination of the load options in `given`. Any may be a list.

    Without `kv`, a bundle is measured as it is, and a plain model in the `defaults` formats.
    """
    lists = {
        name: list(value) if isinstance(value, list | tuple) else [value]
        for name, value in given.items()
        if value not in (None, [], ())
    }
    located = {source: locate(source) for source in sources}
    if len({checkpoint.fingerprint() for checkpoint, _ in located.values()}) > 1:
        raise AccelError("the sources must share one base model")
    packed = [checkpoint.packing for checkpoint, _ in located.values() if checkpoint.packing]
    if "weight_bits" in lists and not any(packing.weight_bits for packing in packed):
        raise AccelError("--weight-bits needs a source with RRQ weights")
    if with_plain_rounding and not any(packing.weights for packing in packed):
        raise AccelError("--plain-rounding needs a source with quantized weights")
    if "activation_bits" in lists and not any(map(_is_quantized, packed)):
        raise AccelError("--activation-bits needs a source with quantized weights")
    if "shortlist" in lists and all(packing.shortlist is None for packing in packed):
        raise AccelError("--shortlist needs a source with a packed head beside its tied table")
    evicts = "evict" in lists or any(EvictionPart.of(bundle) for _, bundle in located.values())
    if lists.keys() & {"keep", "kv_budget"} and not evicts:
        raise AccelError("--keep and --kv-budget apply to eviction; choose a policy with --evict")

    found: dict[str, Candidate] = {}
    dense, has_subject = _dense(list(located.values())), packed or evicts or "scan" in lists
    rounded = cache(partial(rounded_copy, dense, device=device))
    for source, (checkpoint, bundle) in located.items():
        usual = [resolve({}, bundle).kv.kv] if bundle else [EXACT] if has_subject else defaults
        for options in _combinations({"kv": usual} | lists, checkpoint, bundle):
            settings = resolve(options, bundle)
            variant = checkpoint.read_as(settings.weights)
            check_settings(settings, variant.model_spec)
            parts = Parts.find(settings, bundle, variant)
            eviction = (part := parts.eviction) and part.settings
            exits = parts.exits and parts.exits.is_on and f"tide {parts.exits.threshold:g}"
            policy = eviction.evict if eviction else None
            is_fitted = (
                settings.kv.is_calibrated or variant.packing or (part and part.policy.weights)
            )
            ways = [(_label(variant), variant, options, False)]
            if with_plain_rounding and _has_whole_rrq(variant):
                ways.append((_label(variant).replace("rrq", "rounded"), variant, options, True))
            elif with_plain_rounding and variant.packing and variant.packing.weights:
                # It has a head of its own, without a shortlist.
                own = validate(LoadOptions, {k: v for k, v in options.items() if k != "shortlist"})
                copy = rounded(variant.packing.weights).read_as(resolve(own, None).weights)
                ways.append((f"rounded {_label(copy)}", copy, own, False))
            for label, files, chosen, is_rounded in ways:
                words = ("accel", settings.kv, label, eviction, settings.scan, exits)
                name = " ".join(str(word) for word in words if word)
                if name in found and is_fitted and (files is variant or settings.kv.is_calibrated):
                    scorer = settings.eviction.evict if settings.eviction else None
                    name += f" ({scorer if scorer != policy else source})"
                traits = (is_rounded, str(settings.kv), policy, device)
                found.setdefault(name, Candidate(name, dense, bundle, chosen, files, *traits))
    return list(found.values())


def _label(checkpoint: Checkpoint) -> str:
    """Its packed weights, with the activations' bits if the user chose them."""
    if not (packing := checkpoint.packing):
        return ""
    rotated = " rotated" * any(entry.rotated for entry in packing.modules.values())
    return f"{packing}{rotated}" + (f" a{bits}" if (bits := packing.activation_bits) else "")


def _combinations(
    lists: Mapping[str, Sequence[Any]], checkpoint: Checkpoint, bundle: Bundle | None
) -> Iterator[LoadOptions]:
    """Drops the options that do not apply to a combination. `keep` and `kv_budget` are one axis."""
    packing, seen = checkpoint.packing, []
    weights = ("weight_bits", "activation_bits", "shortlist")
    order = dict.fromkeys(("kv", *weights, "evict", "keep", "scan", *lists))
    axes = {name: [{name: value} for value in lists.get(name, ())] for name in order}
    axes["keep"] += axes.pop("kv_budget", [])
    for chosen in product(*filter(None, axes.values())):
        options = dict(ChainMap(*chosen))
        evicts = options.get("evict", EvictionPart.of(bundle) or NONE) != NONE
        applies = {
            "kv_transform": options["kv"] != EXACT,
            "weight_bits": packing and packing.weight_bits,
            "activation_bits": packing and _is_quantized(packing),
            "shortlist": packing and packing.shortlist is not None,
            "exit_threshold": options.get("early_exit") != NONE,
            **dict.fromkeys(("keep", "kv_budget"), evicts),
            **{name: options.get("scan") != NONE for name in options if name.startswith("scan_")},
        }
        options = {name: value for name, value in options.items() if applies.get(name, True)}
        if options not in seen:
            seen.append(options)
            yield validate(LoadOptions, options)


def _has_whole_rrq(checkpoint: Checkpoint) -> bool:
    return bool(
        (packing := checkpoint.packing) and packing.weight_bits and not packing.right_factors
    )


def _is_quantized(packing: PackingConfig) -> bool:
    return any(entry.format for entry in packing.modules.values())


def _dense(located: Sequence[tuple[Checkpoint, Bundle | None]]) -> Checkpoint:
    for checkpoint, _ in located:
        if not checkpoint.packing:
            return checkpoint
    try:
        return next(bundle for _, bundle in located if bundle).find_base()
    except (AccelError, StopIteration) as error:
        raise AccelError("the model that was packed cannot be found; add it as a source") from error


def check_length(checkpoint: Checkpoint, tokens: int) -> None:
    if tokens > checkpoint.model_spec.context:
        raise AccelError(
            f"the measurement needs {tokens} positions, "
            f"past the model's context of {checkpoint.model_spec.context}"
        )
