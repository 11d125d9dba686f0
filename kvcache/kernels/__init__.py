"""Operators on pages: each has a contract, a reference and native forms."""

from kvcache.kernels.attend import attend, attend_partly
from kvcache.kernels.decoder import Decoder, decode_layer, run_layer
from kvcache.kernels.prefill import attend_prefill
from kvcache.kernels.step import write_and_attend
from kvcache.kernels.write import write

__all__ = [
    "Decoder",
    "attend",
    "attend_partly",
    "attend_prefill",
    "decode_layer",
    "run_layer",
    "write",
    "write_and_attend",
]
