"""The constants of `kvcache.quantization.layout` that a kernel is compiled for."""

import functools
from dataclasses import dataclass

import triton

from kvcache.quantization.codecs import GAUSSIAN_STEPS, PAGE_TOKENS, Codec

# The tensor cores' smallest inner dimension in 8 bits, and their fewest rows.
MIN_KEY_WIDTH, MIN_VALUE_WIDTH = 32, 16


@dataclass(frozen=True)
class PageLayout:
    """Pages of keys or of values.

    Attributes:
        fields: the codes in a byte, or 1.
        columns: a row's bytes, or its elements if they are wider.
        width: `columns`, padded to a size that Triton takes.
        rank: how many magnitudes a clipped row keeps, or 0 if it is not clipped.
    """

    holds_keys: bool
    dim: int
    bits: int
    affine: bool
    is_float16: bool
    fields: int
    columns: int
    width: int
    code_bytes: int
    page_bytes: int
    rank: int
    step: float


@functools.cache
def layout_of(codec: Codec, dim: int, holds_keys: bool) -> PageLayout:
    fields = max(1, 8 // codec.bits)
    columns = dim // fields
    rank = int(codec.clip * dim) + 1
    min_width = MIN_KEY_WIDTH if holds_keys else MIN_VALUE_WIDTH
    return PageLayout(
        holds_keys=holds_keys,
        dim=dim,
        bits=codec.bits,
        affine=codec.affine,
        is_float16=codec.is_float16,
        fields=fields,
        columns=columns,
        width=max(triton.next_power_of_2(columns), min_width),
        code_bytes=PAGE_TOKENS * dim * codec.bits // 8,
        page_bytes=PAGE_TOKENS * codec.row_bytes(dim),
        rank=rank if codec.affine and rank < dim else 0,
        step=GAUSSIAN_STEPS.get(codec.bits, 0.0),
    )
