"""A fixed rotation after centring, as in QuaRot (arXiv 2404.00456) and KV4-RL (arXiv 2610.14448).

A rotation alone would spread a large constant key offset, such as Qwen2's bias, over every
channel. The means are all that is fitted, and a few dozen tokens are enough for them.
"""

import functools

import torch

from kvcache.calibration.moments import LayerMoments
from kvcache.quantization.basis import Basis, Transform
from quant.transforms import signed_hadamard


def fit(moments: LayerMoments) -> Transform:
    means = (moments.keys.mean, moments.values.mean)
    return moments.transform(*(Basis.of(mean, _rotation(mean.shape[-1])) for mean in means))


@functools.cache
def _rotation(dim: int) -> torch.Tensor:
    """One tensor for all layers, so that it stays in the CPU's cache."""
    return signed_hadamard(dim, "cpu").float()[None]
