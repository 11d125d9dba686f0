"""A GPU's softmax reads float16 and writes float32 in one operator."""

import torch

from tests.card.tensors import stand_in


@stand_in(torch.ops.aten._softmax.default)
def softmax(x, dim, half_to_float):
    return torch.ops.aten._softmax(x.float() if half_to_float else x, dim, False)
