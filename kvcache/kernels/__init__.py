"""Operators on pages: each has a contract, a reference and native forms."""

from kvcache.kernels.attend import attend, attend_partly
from kvcache.kernels.prefill import attend_prefill
from kvcache.kernels.write import write

__all__ = ["attend", "attend_partly", "attend_prefill", "write"]
