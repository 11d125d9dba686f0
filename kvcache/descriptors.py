"""ctypes declarations of the KV cache's structures and functions in csrc/cpu/api.h."""

from ctypes import POINTER, Structure, c_double, c_float, c_int64

import torch

from kvcache.quantization import basis, layout
from quant.kernels.decoder import DecoderDescriptor
from quant.native import Span, function, span


class Codec(Structure):
    _fields_ = (("bits", c_int64), ("affine", c_int64), ("clip", c_double))


class Pages(Structure):
    _fields_ = (("data", Span), ("codec", Codec))


class Basis(Structure):
    _fields_ = (("mean", Span), ("encode", Span), ("decode", Span))


class Storage(Structure):
    _fields_ = (("pool", Pages), ("residual", Pages), ("basis", Basis), ("dim", c_int64))


class Layer(Structure):
    _fields_ = (
        ("keys", Storage),
        ("values", Storage),
        *((name, c_int64) for name in ("heads", "sinks", "recent", "residual_pages", "window")),
        *((name, c_int64) for name in ("is_chunked", "is_latent")),
        ("softcap", c_double),
        ("drift", Span),
        ("drift_pages", c_int64),
    )


class Batch(Structure):
    _fields_ = (
        *((name, Span) for name in ("table", "lengths", "offsets", "residual_starts", "residuals")),
        *((name, Span) for name in ("origins", "ancestors")),
        ("sequences", c_int64),
        ("columns", c_int64),
    )


DecoderPtr, LayerPtr, BatchPtr = POINTER(DecoderDescriptor), POINTER(Layer), POINTER(Batch)

accel_write = function("accel_write", c_int64, LayerPtr, BatchPtr, Span, Span)
accel_read = function("accel_read", LayerPtr, BatchPtr, Span, c_int64, Span)
accel_attend = function(
    "accel_attend", c_int64, LayerPtr, BatchPtr, Span, c_int64, c_float, c_int64, Span, Span
)
accel_decode_layer = function(
    "accel_decode_layer", c_int64, DecoderPtr, LayerPtr, BatchPtr, Span, Span, Span, Span, Span
)
accel_select = function("accel_select", c_int64, Span, c_int64, c_float, Span, Span)
accel_compact = function("accel_compact", LayerPtr, BatchPtr, Span, Span, c_int64, c_int64)
accel_keep_paths = function("accel_keep_paths", POINTER(LayerPtr), POINTER(BatchPtr), c_int64, Span)
accel_scan = function("accel_scan", c_int64, Span, c_int64, Span, Span, c_int64, c_int64, Span)
accel_attend_chosen = function(
    "accel_attend_chosen", c_int64, Span, c_int64, c_int64, Span, Span, c_float, Span
)


def storage(pool: layout.Pages, residual: layout.Pages, stored_in: basis.Basis) -> Storage:
    def pages(source: layout.Pages) -> Pages:
        if (codec := source.codec).is_float16:
            raise ValueError("the CPU's kernels compute in float32, and take no float16 pages")
        return Pages(span(source.data, torch.uint8), Codec(codec.bits, codec.affine, codec.clip))

    parts = Basis(span(stored_in.mean), span(stored_in.encode), span(stored_in.decode))
    return Storage(pages(pool), pages(residual), parts, pool.dim)
