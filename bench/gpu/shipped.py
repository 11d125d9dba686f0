"""The launches that an entry of the tuning table stands for, without memory or a GPU."""

from dataclasses import replace
from typing import Any

import torch

from bench.kernels.operators import format_of
from kvcache.kernels import Rotary
from kvcache.kernels.gpu import launches
from kvcache.kernels.gpu.tuning import Config
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.quantization.basis import Basis, Drift, Transform
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, MAX_HEAD_DIM, Format, exact_format
from quant.kernels import RMSNorm
from quant.kernels.gpu.launch import Launch

META = torch.device("meta")
HEADS, GROUP, COLUMNS, PROCESSORS = 8, 4, 512, 132
TOKENS_OF_KIND = {"step": 1, "block": 8, "prefill": 512}


def parse(key: str) -> tuple[Format, int, int]:
    """An entry's usual format, its head size, and its new tokens in each sequence."""
    bits, dim, kind = key.split("/")
    floats = {"16": torch.bfloat16, "32": torch.float32}.get(bits)
    fmt = exact_format(floats) if floats else format_of(f"int{bits}")
    return fmt, int(dim), TOKENS_OF_KIND[kind]


def drifting(dim: int) -> Transform:
    """The usual transform of a layer with RoPE."""
    with META:
        basis = Basis.of(torch.empty(HEADS, dim), torch.empty(HEADS, dim, dim))
        return Transform(basis, basis, drift=Drift(torch.empty(33, HEADS, dim), 4))


def operands(
    fmt: Format, dim: int, count: int, sequences: int, heads: int = HEADS, **traits: Any
) -> tuple[Layer, Batch]:
    """`traits` are fields of the `LayerSpec`."""
    with META:
        basis = Basis.of(torch.empty(heads, dim), torch.empty(heads, dim, dim))
        transform = Transform(basis, basis) if fmt.keys.bits <= 8 else Transform()
        table = torch.empty(sequences, heads, COLUMNS, dtype=torch.int32)
    lengths, offsets = table.new_empty(sequences, heads), table.new_empty(sequences + 1)
    layer = Layer(
        replace(LayerSpec(heads, dim, fmt, transform, is_latent=dim == MAX_HEAD_DIM), **traits),
        META,
    )
    layer.grow(COLUMNS, sequences)
    return layer, Batch(table, lengths, offsets, lengths, table.new_empty(sequences), count)


def decode_step(
    fmt: Format,
    dim: int,
    count: int,
    config: Config,
    sequences: int = 8,
    in_graph: bool = True,
    has_sinks: bool = False,
    group: int = GROUP,
    **traits: Any,
) -> dict[str, Launch]:
    """One layer's launches, by kernel name. Planning them on the meta device shows none syncs.

    With more tokens than a decode step takes, they are those of a prefill's history.
    """
    layer, batch = operands(fmt, dim, count, sequences, **traits)
    dtype = torch.bfloat16 if fmt.keys.has_codes else fmt.keys.dtype
    keys = torch.empty(sequences * count, layer.spec.heads, dim, dtype=dtype, device=META)
    queries = keys.repeat(1, group, 1)
    if count > MAX_DECODE_TOKENS:
        rows = launches.NewRows(queries)
        asked = launches.Attention(0.1, False, queries, queries[..., 0].float())
    else:
        norm = RMSNorm(keys[0, 0], 1e-6)
        rope = None if layer.spec.is_latent else Rotary(keys[:, 0], keys[:, 0], norm, norm)
        rows = launches.NewRows(queries, keys, keys, rope)
        asked = launches.Attention(0.1, True, queries, None, keys[0, 0] if has_sinks else None)
        if in_graph:
            located = batch.table.new_empty(6, dtype=torch.int64)
            ancestors = batch.table.new_empty(len(keys)) if count > 1 else None
            batch = replace(batch, addresses=located, ancestors=ancestors)
    planned = launches.attend(layer, batch, rows, asked, config, PROCESSORS)
    return {launch.kernel.__name__: launch for launch in planned}
