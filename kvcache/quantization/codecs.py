"""How one head's key or value row becomes codes, and which codecs make up a layer's format."""

from dataclasses import dataclass

import torch

PAGE_TOKENS = 64
# The most tokens that one call may add in decode mode. Residual windows have this slack.
MAX_DECODE_TOKENS = 32
# An MLA latent is 512 channels and a rotary key of 64.
MAX_HEAD_DIM = 576
HEAD_DIM_STEP = 16

# The uniform steps, in units of the row's rms, with the least error on Gaussian rows (Max, 1960).
GAUSSIAN_STEPS = {2: 0.996, 4: 0.335}
TINY = 1e-30


@dataclass(frozen=True)
class Codec:
    """How a row is quantized.

    32 bits is float32 and 16 is bfloat16, unless `is_float16`. With 8, 4 or 2 bits, a row is
    `scale * (code - (2**bits - 1) / 2)`, or `scale * code + offset` if `affine`. Scales and offsets
    are bfloat16, because a rotated float16 row can leave float16's range.

    Attributes:
        clip: an affine row is first clamped to this quantile of its magnitudes.
    """

    bits: int
    affine: bool = False
    clip: float = 1.0
    is_float16: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """The type of a page's elements."""
        if self.bits == 16:
            return torch.float16 if self.is_float16 else torch.bfloat16
        return torch.uint8 if self.has_codes else torch.float32

    @property
    def has_codes(self) -> bool:
        return self.bits <= 8

    @property
    def scales_per_row(self) -> int:
        return (1 + self.affine) * self.has_codes

    def row_bytes(self, dim: int) -> int:
        return dim * self.bits // 8 + 2 * self.scales_per_row

    def encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows `[n, dim]` to uint8 codes `[n, dim]` and bfloat16 scales `[n, scales_per_row]`."""
        top = 2**self.bits - 1

        def cut(values: torch.Tensor, step: torch.Tensor, start: float) -> torch.Tensor:
            return (values / step.float().clamp(min=TINY) + start).clamp(0, top).floor()

        if self.affine:
            rank = min(int(self.clip * rows.shape[-1]) + 1, rows.shape[-1])
            limit = rows.abs().kthvalue(rank, keepdim=True).values
            low, high = rows.clamp(-limit, limit).aminmax(dim=-1, keepdim=True)
            offset = low.bfloat16()
            scale = ((high - offset).clamp(min=0) / top).bfloat16()
            return cut(rows - offset, scale, 0.5).byte(), torch.cat((scale, offset), dim=-1)
        if self.bits == 8:
            scale = (rows.abs().amax(-1, keepdim=True) / 127).bfloat16()
            return cut(rows, scale, 128).byte(), scale

        squares = rows.square().sum(-1, keepdim=True)
        step = GAUSSIAN_STEPS[self.bits] * (squares / rows.shape[-1]).sqrt()
        codes = cut(rows, step, (top + 1) / 2)
        # This scale preserves a row's dot product with itself. The least-squares scale would
        # shrink quantized keys, and so bias attention toward the residual window.
        scale = squares / (rows * (codes - top / 2)).sum(-1, keepdim=True).clamp(min=TINY)
        return codes.byte(), scale.bfloat16()

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Codes `[n, dim]` and scales `[n, scales_per_row]` to float32 `[n, dim]`."""
        scales = scales.float()
        if self.affine:
            return codes * scales[:, :1] + scales[:, 1:]
        return (codes - (2**self.bits - 1) / 2) * scales


FLOAT32 = Codec(32)
BFLOAT16 = Codec(16)
FLOAT16 = Codec(16, is_float16=True)


@dataclass(frozen=True)
class Format:
    """A layer's codecs. The first `sinks` and last `recent` tokens also get a `residual` copy."""

    keys: Codec = FLOAT32
    values: Codec = FLOAT32
    residual: Codec = BFLOAT16
    sinks: int = 0
    recent: int = 0

    @property
    def residual_pages(self) -> int:
        if not self.sinks and not self.recent:
            return 0
        return pages_for(self.sinks + self.recent + MAX_DECODE_TOKENS)

    @property
    def residual_capacity(self) -> int:
        """How many of the latest tokens the residual window holds, after the sinks."""
        return self.residual_pages * PAGE_TOKENS - self.sinks


def exact_format(dtype: torch.dtype) -> Format:
    """The smallest format that stores rows of this dtype losslessly."""
    codec = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}.get(dtype, FLOAT32)
    return Format(codec, codec)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
