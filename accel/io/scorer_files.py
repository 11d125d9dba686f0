"""Reads published scorers, and checks that a scorer fits its model."""

from collections.abc import Mapping

import safetensors.torch
import torch

from accel.errors import AccelError, explained, first_line
from accel.io.checkpoint import Checkpoint
from accel.io.hub import find_folder
from accel.io.json_files import read_json
from kvcache.eviction.policies.kvzap import KVzap
from kvcache.eviction.policy import Policy, Tokens

_PUBLISHED_FILES = ("config.json", "model.safetensors")


def read_published(source: str, checkpoint: Checkpoint) -> tuple[str, Policy]:
    """A KVzap scorer in NVIDIA's format, from a folder or the hub, and its policy's name."""
    folder = find_folder(source, _PUBLISHED_FILES)
    if missing := [name for name in _PUBLISHED_FILES if not (folder / name).is_file()]:
        raise AccelError(f"{source} is neither a bundle nor a KVzap scorer: it has no {missing[0]}")
    config, model_spec = read_json(folder / "config.json"), checkpoint.model_spec
    if config.get("model_type") != "kvzap":
        raise AccelError(f"{source} is not a KVzap scorer: its model_type is not 'kvzap'")
    layer = model_spec.full_attention("evict")
    sizes = {
        "input_dim": layer.input_size,
        "output_dim": layer.kv_heads,
        "n_modules": len(model_spec.layers),
    }
    for field, size in sizes.items():
        if config.get(field) != size:
            raise AccelError(
                f"the scorer {source} was made for another model: its {field} is "
                f"{config.get(field)!r}, and {checkpoint.name} needs {size}"
            )
    try:
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        check_finite(tensors)
        full = [index for index, window in enumerate(model_spec.windows) if window is None]
        policy = KVzap.from_published(tensors, full)
    except KeyError as error:
        raise AccelError(f"the scorer {source} lacks the tensor {error}") from error
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise AccelError(f"cannot read the scorer {source}: {first_line(error)}") from error
    return "kvzap" if "first" in policy.weights else "kvzap-linear", policy


def check_fit(policy: Policy, checkpoint: Checkpoint) -> None:
    """Scores one dummy token, so that a shape mismatch shows at load time."""
    model_spec = checkpoint.model_spec
    layers, layer = model_spec.windows.count(None), model_spec.full_attention("evict")
    hidden, heads = torch.zeros(layers, 1, layer.input_size), layer.kv_heads
    keys, values = (torch.zeros(layers, 1, heads, n) for n in (layer.head_dim, layer.value_dim))
    problem = f"the scorer does not fit {checkpoint.name}"
    with explained(problem, KeyError, IndexError, ValueError, RuntimeError):
        features = policy.features(Tokens(hidden, keys, values))
        policy.score(features, None, 0)
        is_whole = all(len(weight) == layers for weight in policy.weights.values())
        if not is_whole or features.shape != (layers, heads, 1, policy.feature_size):
            raise ValueError("it has another number of layers or heads")


def check_finite(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.numel() or not tensor.float().isfinite().all():
            raise ValueError(f"its tensor {name} is empty or not finite")
