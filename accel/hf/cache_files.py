"""A cache on disk. docs/documents.md describes the format."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel.config.schema import Location
from accel.errors import AccelError, explained
from accel.hf.cache import CACHE_KEYWORD, Composition, PagedCache
from accel.hf.fingerprint import check_fingerprint, fingerprint_of, probe_of
from accel.hf.recurrent_state import SequenceState, with_states
from accel.hf.runtime import Runtime, runtime_of
from accel.io.json_files import reporting_damage
from accel.io.tensor_files import Contents, TensorFormat
from accel.probe.anatomy import states_of
from kvcache import saving
from kvcache.layer import LayerSpec
from kvcache.quantization import basis
from kvcache.quantization.codecs import Codec
from kvcache.sparse.memory import NoRoomError

CACHE = TensorFormat("accel_cache", "a saved cache", 1)
_TRANSFORM = "transform."


def save_cache(runtime: Runtime, cache: PagedCache, path: Location) -> None:
    assert cache.identity
    header, tensors = contents_of(runtime, cache)
    header["model"] = fingerprint_of(runtime, cache.identity)
    is_current = cache.identity.weights == runtime.weights.value
    probe = probe_of(runtime) if is_current else {}
    CACHE.write(_path_of(path), Contents(header, {**tensors, **probe}))


def load_cache(model: Any, path: Location) -> PagedCache:
    """Opens what `cache.save` wrote. A damaged file, or another model's, is refused.

    Args:
        model: from `accel.load`, with the weights and the cache settings that made the file.
    """
    runtime, file = runtime_of(model), _path_of(path)
    header, tensors = contents = CACHE.read(file)
    with reporting_damage(str(file)):
        saved, composition = dict(header["model"]), header["composition"]
        adapter = composition and composition["adapter"]
    with explained(f"{file} is damaged: it lacks a field", KeyError):
        check_fingerprint(runtime, saved, tensors, file)
    if adapter and adapter != (runtime.parts.documents and runtime.parts.documents.digest):
        raise AccelError(f"{file} was composed with adapters for documents that this model lacks")
    return cache_of(runtime, contents, str(file))


def contents_of(runtime: Runtime, cache: PagedCache) -> Contents:
    store, columns = cache.store, cache.get_seq_length()
    composition = cache.composition and cache.composition._asdict()
    header: dict[str, Any] = {"composition": composition, "columns": columns}
    if not columns:
        return Contents(header, {})
    header |= {"skipped": store.skipped, "key_bits": [x.format.keys.bits for x in store.specs]}
    tensors = saving.to_tensors(store)
    logged = [cache.log.read(row, length) for row, length in enumerate(store.lengths)]
    ids, positions = np.concatenate(logged, 1)
    found = {"token_ids": ids, "positions": positions, "attention_mask": cache.real_columns()}
    tensors |= {name: torch.from_numpy(x.copy()) for name, x in found.items()}
    if _is_probed(runtime):
        tensors |= {_TRANSFORM + name: x for name, x in _transforms(store.specs).items()}
    for row, state in enumerate(cache.states.sequences if cache.states else ()):
        for module, layer in state.layers.items():
            states = (x.to("cpu", copy=True) for x in states_of(layer))
            tensors |= {f"states.{row}.{module}.{n}": x for n, x in enumerate(states)}
    return Contents(header, tensors)


def cache_of(runtime: Runtime, contents: Contents, name: str) -> PagedCache:
    """The reverse of `contents_of`. `name` is for messages."""
    header, tensors = contents
    if not header.get("columns"):
        return runtime.empty_cache()
    with (
        explained(f"{name} does not fit in memory", NoRoomError),
        reporting_damage(name, IndexError),
        torch.inference_mode(False),
    ):
        real, lengths = tensors["attention_mask"].numpy(), tensors["lengths"].tolist()
        if real.sum(1).tolist() != lengths or sum(lengths) != len(tensors["token_ids"]):
            raise ValueError("its lengths are not those of its tokens")
        cache = runtime.empty_cache(_specs_of(runtime, contents), header["skipped"])
        saving.from_tensors(cache.store, tensors)
        cache.log.write([], lengths, torch.stack((tensors["token_ids"], tensors["positions"])))
        cache.add_columns(real.shape[1], torch.from_numpy(real))
        if cache.states:
            cache.states.sequences = list(_recurrent_states(runtime, tensors, lengths))
        cache.composition = header["composition"] and Composition(**header["composition"])
    return cache


def _path_of(path: Location) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise AccelError(f"a cache's file is given by its path, not as a {type(path).__name__}")
    return Path(path).expanduser()


def _is_probed(runtime: Runtime) -> bool:
    return not runtime.parts.kv.settings.is_exact and not runtime.parts.kv.transforms


def _transforms(specs: Sequence[LayerSpec]) -> dict[str, torch.Tensor]:
    return basis.to_tensors([spec.transform for spec in specs])


def _specs_of(runtime: Runtime, contents: Contents) -> list[LayerSpec]:
    """Means that are probed at each load differ between machines, so codes keep their own."""
    specs, bits = runtime.specs, contents.header["key_bits"]
    tensors = {
        name.removeprefix(_TRANSFORM): x
        for name, x in contents.tensors.items()
        if name.startswith(_TRANSFORM)
    }
    own = _transforms(specs) if tensors else {}
    if own.keys() != tensors.keys() or not all(torch.equal(own[k], tensors[k]) for k in own):
        shapes = [(x.heads, x.dim, None if x.is_latent else x.value_dim) for x in specs]
        saved = basis.from_tensors({name: x.clone() for name, x in tensors.items()}, shapes)
        layers = zip(specs, saved, runtime.devices, strict=True)
        specs = [replace(spec, transform=x.to(device)) for spec, x, device in layers]
    return [
        x if n == x.format.keys.bits else replace(x, format=replace(x.format, keys=Codec(n)))
        for x, n in zip(specs, bits, strict=True)
    ]


@torch.no_grad()
def _recurrent_states(
    runtime: Runtime, tensors: Mapping[str, torch.Tensor], lengths: Sequence[int]
) -> Iterator[SequenceState]:
    """transformers' cache layers hold flags beside their states, so a real token makes them."""
    example = runtime.empty_cache()
    token = torch.zeros(1, 1, dtype=torch.long, device=runtime.device)
    runtime.body(input_ids=token, **{CACHE_KEYWORD: example})
    assert example.states
    for row, length in enumerate(lengths):
        layers = {}
        for module, layer in example.states.sequences[0].layers.items() if length else ():
            states = []
            for n, like in enumerate(states_of(layer)):
                if (state := tensors[f"states.{row}.{module}.{n}"]).shape != like.shape:
                    raise ValueError(f"the state of {module} does not fit the model")
                states.append(state.to(like, copy=True))
            layers[module] = with_states(layer, iter(states))
        yield SequenceState(length, layers)
