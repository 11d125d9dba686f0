"""Whether a file was written by this model, with these settings.

The checksum of the weights covers every byte, but goes by how they lie in memory. On another device
or in another release, the model's output for a few tokens decides instead.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.cache_identity import CacheIdentity
from accel.hf.runtime import Runtime
from accel.probe.anatomy import probe_ids
from accel.utils.digests import digest_of
from accel.version import __version__
from kvcache.quantization.codecs import exact_format
from kvcache.store import KVStore
from quant import native

_PROBE_TOKENS = 8
# For float32 products, and for those that round their activations.
_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.05


def fingerprint_of(runtime: Runtime, identity: CacheIdentity) -> dict[str, Any]:
    """For a cache of this `identity` that the model has made."""
    settings = {name: x for name, x in identity.options().items() if name != "device"}
    settings["dtype"] = str(identity.dtype).removeprefix("torch.")
    parts = runtime.parts
    exits = parts.exits if identity.early_exit else None
    trained = {x.name: x.tensors() for x in (parts.kv, parts.eviction, parts.scan, exits) if x}
    versions = (__version__, native.ABI_VERSION, torch.__version__, transformers.__version__)
    layout = (
        *versions,
        runtime.device.type,
        runtime.weight_dtype,
        native.backend_for(runtime.like),
    )
    return {
        "geometry": identity.model_spec.geometry(),
        "settings": settings,
        "parts": {k: digest_of(x[name] for name in sorted(x)) for k, x in trained.items() if x},
        "checksum": identity.weights,
        "layout": " ".join(map(str, layout)),
        "rounds": runtime.dtype != torch.float32 or getattr(runtime.model, "is_quantized", False),
    }


def probe_of(runtime: Runtime) -> dict[str, torch.Tensor]:
    ids = probe_ids(runtime.anatomy.config, _PROBE_TOKENS).cpu()
    return {"probe.ids": ids, "probe.states": _final_states(runtime, ids)}


def check_fingerprint(
    runtime: Runtime, saved: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], path: Path
) -> None:
    own = fingerprint_of(runtime, runtime.identity)
    if saved["geometry"] != own["geometry"]:
        raise AccelError(f"{path} was made for another model, whose shape differs")
    if saved["checksum"] != own["checksum"]:
        tolerance = _ROUNDED_TOLERANCE if saved["rounds"] or own["rounds"] else _TOLERANCE
        if saved["layout"] == own["layout"] or not _error(runtime, tensors) < tolerance:
            raise AccelError(f"{path} was made for another model, whose weights or config differ")
    for name, value in saved["settings"].items():
        # Codes are the same whatever the activations' dtype.
        matters = name != "dtype" or runtime.parts.kv.settings.is_exact
        if matters and value != (wanted := own["settings"].get(name)):
            raise AccelError(
                f"{path} was made with {name}={value}, and this model has {name}={wanted}"
            )
    for name in saved["parts"] | own["parts"]:
        if saved["parts"].get(name) != own["parts"].get(name):
            raise AccelError(f"{path} was made with another bundle, whose part {name!r} differs")


def _error(runtime: Runtime, tensors: Mapping[str, torch.Tensor]) -> float:
    ids, expected = tensors.get("probe.ids"), tensors.get("probe.states")
    if (
        ids is None
        or expected is None
        or ids.max() >= runtime.model.get_input_embeddings().num_embeddings
    ):
        return torch.inf
    if (found := _final_states(runtime, ids)).shape != expected.shape:
        return torch.inf
    # The median, since a last bit may send a token to another expert.
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


@torch.no_grad()
def _final_states(runtime: Runtime, ids: torch.Tensor) -> torch.Tensor:
    """Float32 `[tokens, hidden]` on the CPU, for `ids` `[tokens]`."""
    formats = (exact_format(runtime.dtype_on(device)) for device in runtime.devices)
    specs = [x.stored_as(fmt) for x, fmt in zip(runtime.model_spec.layers, formats, strict=True)]
    cache = runtime.with_states(PagedCache(KVStore(specs, runtime.devices)))
    inputs = {CACHE_KEYWORD: cache, "accel_is_prompt": True}
    states = runtime.body(input_ids=ids[None].to(runtime.device), **inputs).last_hidden_state
    found: torch.Tensor = states[0].float().cpu()
    return found
