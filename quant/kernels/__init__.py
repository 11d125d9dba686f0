"""Operators on activations and weights: each has a contract, a reference and native back ends."""

from quant.kernels.linear import GATES, gated_linear, linear, linears
from quant.kernels.norm import RMSNorm, rms_norm
from quant.kernels.rope import rope_

__all__ = ["GATES", "RMSNorm", "gated_linear", "linear", "linears", "rms_norm", "rope_"]
