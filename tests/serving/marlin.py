"""Stands in for Marlin's two compiled kernels. SGLang's own code around them runs as it is.

The codes keep their order. The scales come as SGLang has shuffled them, which is undone here.
"""

from types import SimpleNamespace

import torch

# Its value scales every product, so that a test can break the kernel.
GAIN = "ACCEL_CARD_MARLIN_GAIN"


def take_plain_parameters(scheme):
    """A tensor on the pretended GPU cannot have the class of SGLang's parameters too."""

    def transpose(parameter, **dims):
        parameter.data = parameter.data.T

    scheme.isinstance, scheme.permute_param_layout_ = lambda *unused: True, transpose
    # The real types come with `sgl_kernel`.
    scheme.WNA16_SUPPORTED_TYPES_MAP = {n: SimpleNamespace(size_bits=n) for n in (4, 8)}


def repack(compiled, b_q_weight, perm, size_k, size_n, num_bits):
    return b_q_weight.reshape(size_k // 16, -1)


def multiply(gain, compiled, a, c, b_q_weight, b_scales, global_scale, *unused, **sizes):
    inputs, outputs = sizes["size_k"], sizes["size_n"]
    codes = b_q_weight.view(-1, outputs).T.contiguous().view(torch.uint8).int()
    levels = codes - 128
    if codes.shape[1] < inputs:
        codes = torch.stack((codes & 15, codes >> 4), 2).flatten(1)
        levels = codes - 8
    if global_scale is not None:
        exponent, half = codes >> 1 & 3, (codes & 1) / 2
        size = torch.where(exponent > 0, (1 + half) * 2.0 ** (exponent - 1), half)
        levels = torch.where(codes > 7, -size, size)
        b_scales = (b_scales.view(torch.uint8).short() << 7).view(torch.float16)
        b_scales = b_scales.view(-1, 2, 2).mT.float() * global_scale.float() * 2.0**-14
    scales = b_scales.reshape(-1, 8, 8).mT.reshape(-1, outputs).T.float()
    weight = levels.view(outputs, scales.shape[1], -1) * scales[..., None]
    return (gain * a.float() @ weight.flatten(1).T).to(a.dtype)
