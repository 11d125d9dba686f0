"""Answers a streamed model's calls, from the dense source or from packed files."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.streamed import Call, Product
from accel.runtime.packed_weights import PackedFiles
from quant import kernels
from quant.factored import factors_of
from quant.kernels.activations import at_8_bits
from quant.packed import PackedWeight


def dense_product(
    source: DenseCheckpoint, name: str, device: torch.device, dtype: torch.dtype
) -> Product:
    stored = source.matrix(name)

    @functools.cache
    def rows_of(rows: range) -> torch.Tensor:
        return stored[rows.start : rows.stop].to(device, dtype)

    def product(call: Call) -> torch.Tensor:
        if call.is_lookup:
            return stored[call.x.cpu()].to(device, dtype)
        return by_expert(source, call, len(stored), lambda x, r: F.linear(x.to(dtype), rows_of(r)))

    return product


def packed_product(
    source: DenseCheckpoint,
    files: PackedFiles,
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    has_8_bits: bool = False,
) -> Product:
    """`has_8_bits` imitates 8-bit activations, on any device."""
    if name not in files.packing.modules:
        return dense_product(source, name, device, dtype)
    weight_of = functools.cache(functools.partial(files.weight, name, device, dtype))

    def multiply(x: torch.Tensor, rows: range) -> torch.Tensor:
        for weight in factors_of(weight_of(rows)):
            if has_8_bits and isinstance(weight, PackedWeight):
                x = at_8_bits(x, weight.grid.group, weight.rotation)
            x = kernels.linear(x.float() if x.is_cpu else x.to(dtype), weight)
        return x

    def product(call: Call) -> torch.Tensor:
        if call.is_lookup:
            return weight_of().rows(call.x)
        return by_expert(source, call, files.packing.modules[name].outputs, multiply)

    return product


def by_expert(
    source: DenseCheckpoint,
    call: Call,
    outputs: int,
    multiply: Callable[[torch.Tensor, range], torch.Tensor],
) -> torch.Tensor:
    """`multiply` takes tokens `[n, inputs]`, and the rows of the matrix or stack that they meet."""
    if call.experts is None:
        return multiply(call.x, range(outputs))
    size = outputs // source.checkpoint.anatomy.experts[call.name.rpartition(".")[0]].experts
    parts = zip(call.experts, call.x.split(list(call.experts.values())), strict=True)
    return torch.cat([multiply(x, range(at * size, (at + 1) * size)) for at, x in parts])
