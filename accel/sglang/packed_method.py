"""The quantization method of a SGLang layer whose matrices accel holds."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.linear import ColumnParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.runtime_context import get_parallel

from quant import kernels
from quant.weights import Weight


class Packed(QuantizeMethodBase):
    """A layer that runs on our kernels. `parts` has a matrix for each fused projection.

    `margins` count the columns before and after a rank's own, which fill its outermost groups.
    `width` includes vocabulary padding.
    """

    def __init__(
        self, parts: list[Weight], margins: tuple[int, int] = (0, 0), width: int = 0
    ) -> None:
        self.parts, self._margins, self._width = parts, margins, width

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `[tokens, inputs]`. `bias` is ignored, since the parts hold it."""
        outs = kernels.linears(F.pad(x, self._margins) if any(self._margins) else x, self.parts)
        out = torch.cat(outs, -1) if len(outs) > 1 else outs[0]
        return F.pad(out, (0, self._width - out.shape[-1])) if self._width > out.shape[-1] else out

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """`ids` is `[tokens]`."""
        return self.parts[0].rows(ids)

    def tensors(self) -> list[torch.Tensor]:
        """What it holds outside the layer's parameters."""
        return [tensor for part in self.parts for tensor in part.tensors()]

    def attach_bias(self, layer: Any, sizes: list[int]) -> None:
        """Give the parts views of the layer's bias, which follow its loading and updates."""
        # Row-parallel outputs are summed over ranks, so only the first rank adds the bias.
        adds_bias = isinstance(layer, ColumnParallelLinear) or get_parallel().tp_rank == 0
        if adds_bias and getattr(layer, "bias", None) is not None:
            for part, bias in zip(self.parts, layer.bias.data.split(sizes), strict=True):
                part.bias = bias
