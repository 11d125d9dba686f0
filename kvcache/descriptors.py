"""The store's structures of csrc/cpu/api.h, as ctypes sees them."""

from ctypes import Structure, c_double, c_int64

import torch

from kvcache.quantization import basis, layout
from quant.native import Span, span


class Codec(Structure):
    _fields_ = (("bits", c_int64), ("affine", c_int64), ("clip", c_double))


class Pages(Structure):
    _fields_ = (("data", Span), ("codec", Codec))


class Basis(Structure):
    _fields_ = (("mean", Span), ("encode", Span), ("decode", Span))


class Storage(Structure):
    _fields_ = (("pool", Pages), ("residual", Pages), ("basis", Basis))


class Layer(Structure):
    _fields_ = (
        ("keys", Storage),
        ("values", Storage),
        *(
            (name, c_int64)
            for name in ("heads", "dim", "sinks", "recent", "residual_pages", "window")
        ),
    )


class Batch(Structure):
    _fields_ = (
        *((name, Span) for name in ("table", "lengths", "offsets", "residual_starts", "residuals")),
        ("sequences", c_int64),
        ("columns", c_int64),
    )


def storage(pool: layout.Pages, residual: layout.Pages, stored_in: basis.Basis) -> Storage:
    def pages(source: layout.Pages) -> Pages:
        codec = source.codec
        return Pages(span(source.data, torch.uint8), Codec(codec.bits, codec.affine, codec.clip))

    parts = Basis(span(stored_in.mean), span(stored_in.encode), span(stored_in.decode))
    return Storage(pages(pool), pages(residual), parts)


def batch(table: torch.Tensor, *others: torch.Tensor) -> Batch:
    sequences, _, columns = table.shape
    return Batch(*(span(tensor, torch.int32) for tensor in (table, *others)), sequences, columns)
