"""Packs codes of 2, 3, 4, 6 or 8 bits into bytes, the first code in the lowest bits."""

import torch


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From uint8 `[..., n]` to `[..., n * bits / 8]`."""
    if bits == 3:
        return pack((codes[..., 0::2] | codes[..., 1::2] << 3), 6)
    if bits == 6:
        a, b, c, d = codes.unflatten(-1, (-1, 4)).unbind(-1)
        return torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), -1).flatten(-2)
    first, *later = codes.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    packed = first.clone(memory_format=torch.contiguous_format)
    for index, code in enumerate(later, 1):
        packed |= code << bits * index
    return packed


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """From uint8 `[..., n]` to `[..., n * 8 / bits]`."""
    if bits == 4:
        # Several times faster than a stack.
        wide = packed.to(torch.int16, memory_format=torch.contiguous_format)
        return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)
    if bits == 3:
        pairs = unpack(packed, 6)
        fields = [pairs & 7, pairs >> 3]
    elif bits == 6:
        a, b, c = packed.unflatten(-1, (-1, 3)).unbind(-1)
        fields = [a & 63, (a >> 6 | b << 2) & 63, (b >> 4 | c << 4) & 63, c >> 2]
    else:
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2)
