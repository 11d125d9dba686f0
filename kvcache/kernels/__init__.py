"""Operators on pages: each has a contract, a reference and native back ends."""

from kvcache.kernels.attend import attend, attend_partly
from kvcache.kernels.chosen import attend_chosen
from kvcache.kernels.compact import Cut, compact, compact_together
from kvcache.kernels.decoder import Decoder, decode_layer, fill_layer, run_layer
from kvcache.kernels.paths import keep_paths
from kvcache.kernels.prefill import attend_prefill
from kvcache.kernels.read import read, read_keys
from kvcache.kernels.rotary import Rotary
from kvcache.kernels.scan import scan
from kvcache.kernels.select import select
from kvcache.kernels.step import write_and_attend
from kvcache.kernels.write import write

__all__ = [
    "Cut",
    "Decoder",
    "Rotary",
    "attend",
    "attend_chosen",
    "attend_partly",
    "attend_prefill",
    "compact",
    "compact_together",
    "decode_layer",
    "fill_layer",
    "keep_paths",
    "read",
    "read_keys",
    "run_layer",
    "scan",
    "select",
    "write",
    "write_and_attend",
]
