"""OSCAR as published (arXiv 2605.17757): a K and a V rotation per layer, and no centring.

Its statistics are taken at the calibration text's own positions. Rows are min-max coded, and at
2 bits clipped first.
"""

from collections.abc import Mapping
from typing import Any

import torch

from kvcache.calibration.moments import MomentSum, by_kv_head
from kvcache.quantization.basis import Basis
from quant.transforms import hadamard, is_power_of_two

KEY_CLIP = 0.96
VALUE_CLIP = 0.92
NEWEST_FILE_VERSION = 3


class Recorder:
    """Needs the calibration text twice, since values are weighted by the finished query moment."""

    def __init__(self) -> None:
        self._queries, self._values = MomentSum(), MomentSum()

    def add_queries(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """The first pass. Each tensor is `[tokens, its heads, dim]`."""
        self._queries.add(by_kv_head(queries, keys.shape[1]))

    def add_values(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """The second pass: each value is weighted by its key's mean squared logit."""
        keys = keys.to("cpu", torch.float64)
        weights = torch.einsum("nhi,hij,nhj->nh", keys, self._queries.result().second, keys)
        self._values.add(values, weights)

    def result(self) -> tuple[Basis, Basis]:
        """The bases of the keys and of the values."""
        keys, values = (rotation(s.result().second.mean(0)) for s in (self._queries, self._values))
        return Basis.of(None, keys[None]), Basis.of(None, values[None])


def rotation(moment: torch.Tensor) -> torch.Tensor:
    """The rotation `[dim, dim]` that gives `moment` `[dim, dim]` a constant diagonal."""
    dim = len(moment)
    axes = torch.linalg.eigh(moment).eigenvectors
    spread = hadamard(dim, moment.device)
    if not is_power_of_two(dim):
        return axes.flip(-1) @ spread
    bit_reversed = [int(f"{j:0{dim.bit_length() - 1}b}"[::-1], 2) for j in range(dim)]
    return (axes @ spread).flip(-1)[:, bit_reversed]


def bases_from_file(content: Any, layers: int, heads: int, dim: int) -> list[Basis]:
    """Reads the dictionary in one of OSCAR's rotation files, of versions 1 to 3."""
    if not isinstance(content, Mapping) or not isinstance(content.get("layers"), Mapping):
        raise ValueError("it has no 'layers' dictionary")
    if (version := content.get("format_version", 1)) not in range(1, NEWEST_FILE_VERSION + 1):
        raise ValueError(f"its format_version is {version}, not 1 to {NEWEST_FILE_VERSION}")
    entries = {str(key): entry for key, entry in content["layers"].items()}
    if set(entries) != set(map(str, range(layers))):
        raise ValueError(
            f"it has {len(entries)} layers, and the model has layers 0 to {layers - 1}"
        )
    return [_read_layer(entries[str(index)], index, heads, dim) for index in range(layers)]


def _read_layer(entry: Any, index: int, heads: int, dim: int) -> Basis:
    def read(name: str, *shape: int) -> torch.Tensor | None:
        tensor = entry.get(name) if isinstance(entry, Mapping) else None
        if tensor is None:
            return None
        if not isinstance(tensor, torch.Tensor) or tensor.shape not in (shape, (heads, *shape)):
            raise ValueError(
                f"layer {index}'s {name} has shape {tuple(getattr(tensor, 'shape', ()))}, and the "
                f"model needs {shape} or {(heads, *shape)}"
            )
        if not tensor.isfinite().all():
            raise ValueError(f"layer {index}'s {name} is not finite")
        return tensor.float().reshape(-1, *shape)

    encode, mean = read("rotation", dim, dim), read("k_mean", dim)
    if encode is None:
        raise ValueError(f"layer {index} has no rotation")
    decode = read("q_rotation", dim, dim)
    decode = read("o_rotation", dim, dim) if decode is None else decode
    if decode is not None:
        encode, decode = torch.broadcast_tensors(encode, decode)
    basis = Basis.of(None if mean is None else mean.expand(heads, dim), encode, decode)
    round_trip = encode @ (encode if decode is None else decode).mT
    if (round_trip - torch.eye(dim, device=encode.device)).abs().max() > 0.02:
        raise ValueError(f"layer {index}'s rotation is not undone by its inverse")
    return basis
