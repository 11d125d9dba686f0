"""The position-averaged balanced transform.

Each head's rows are centred, then stretched so that rounding noise falls in the directions that
matter least: to the queries for K, and to the output projection for V. Unlike a rotation, a stretch
does great harm where its statistics are wrong, so they must cover every position.
"""

import torch

from kvcache.calibration.moments import LayerMoments, Moment
from kvcache.quantization.basis import Basis, Transform
from quant.transforms import balance


def fit(moments: LayerMoments, output_weight: torch.Tensor) -> Transform:
    """Fits one layer, whose output projection is `output_weight` `[hidden, query_heads * dim]`."""
    heads, dim = moments.values.mean.shape
    columns = output_weight.to("cpu", torch.float64).unflatten(1, (heads, -1, dim))
    outputs = torch.einsum("ohgi,ohgj->hij", columns, columns)
    if not moments.layer.is_latent:
        keys = _basis(moments.keys, moments.queries.second)
        return moments.transform(keys, _basis(moments.values, outputs))
    # A latent's noise reaches the output as a value, and through the logit, which scales a value.
    value_energy = (outputs * moments.values.about(moments.values.mean)).sum((1, 2), keepdim=True)
    reader = outputs + moments.layer.scale**2 * value_energy * moments.queries.second
    return moments.transform(latent := _basis(moments.keys, reader), latent)


def _basis(rows: Moment, reader: torch.Tensor) -> Basis:
    encode = balance(rows.about(rows.mean), reader)
    # After `torch.set_num_threads`, torch 2.13's batched LU is wrong for heads of 192 or more.
    inverse = torch.stack([torch.linalg.inv(head) for head in encode])
    return Basis.of(rows.mean, encode, inverse.mT)
