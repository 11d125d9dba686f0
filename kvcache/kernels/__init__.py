"""Operators on pages: each has a contract, a reference and native forms."""

from kvcache.kernels.attend import attend, attend_partly
from kvcache.kernels.compact import compact
from kvcache.kernels.decoder import Decoder, decode_layer, run_layer
from kvcache.kernels.prefill import attend_prefill
from kvcache.kernels.select import select
from kvcache.kernels.step import write_and_attend
from kvcache.kernels.write import write

__all__ = [
    "Decoder",
    "attend",
    "attend_partly",
    "attend_prefill",
    "compact",
    "decode_layer",
    "run_layer",
    "select",
    "write",
    "write_and_attend",
]
