"""Keys as bit planes, after Fathom: the first t planes of a channel are its t-bit quantizer.

In a block of 64 tokens, a channel has the float16 scale a = max |k| and the 4-bit codes
c = clamp(floor(8k / a), -8, 7) + 8. Its first t planes stand for
((c >> (4 - t)) + 1/2 - 2^(t-1)) · a / 2^(t-1).

A store is uint8 `[segments, heads, dim, RECORD_BYTES]`, and grows by segments of 128 blocks. A
record is the blocks' scales and then the planes, highest bit first, so any depth is one run. A
plane is 32-bit words `[2, 128]`, and bit i of word `[half, block]` is that block's token
32 · half + i.
"""

import numpy as np
import torch

PLANES, BLOCK, SEGMENT_BLOCKS = 4, 64, 128
SEGMENT = BLOCK * SEGMENT_BLOCKS
SCALE_BYTES, PLANE_BYTES = 2 * SEGMENT_BLOCKS, 8 * SEGMENT_BLOCKS
RECORD_BYTES = SCALE_BYTES + PLANES * PLANE_BYTES
# What a channel's scales add to the bits that are read for each key.
SCALE_BITS = SCALE_BYTES / PLANE_BYTES
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 65504.0


def store_bytes(tokens: int, heads: int, dim: int) -> int:
    return -(-tokens // SEGMENT) * heads * dim * RECORD_BYTES


def run_bytes(depths: torch.Tensor) -> torch.Tensor:
    """Int32 `[...]`: the bytes read from each record at `depths` `[...]`."""
    return (depths.int() * PLANE_BYTES + SCALE_BYTES) * (depths > 0)


def put(store: torch.Tensor, block: int, keys: torch.Tensor) -> None:
    """Encodes `keys` `[blocks * 64, heads, dim]`, which lie in one segment, from this block on."""
    blocks = keys.float().nan_to_num().unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax(1, keepdim=True).clamp(SMALLEST_SCALE, LARGEST_SCALE).half()
    codes = (blocks * 8).div_(scales).floor_().clamp_(-8, 7).add_(8).byte()
    codes = codes.permute(2, 3, 0, 1).contiguous().cpu().numpy()
    segment, first = divmod(block, SEGMENT_BLOCKS)
    span, (all_scales, words) = slice(first, first + len(blocks)), _parts(store[segment])
    all_scales[..., span] = scales[:, 0].permute(1, 2, 0)
    for plane in range(PLANES):
        packed = np.packbits(codes & 8 >> plane, axis=None, bitorder="little").view(np.int32)
        words[:, :, plane, :, span] = torch.from_numpy(packed).view(*codes.shape[:3], 2).mT


def restored(store: torch.Tensor, depths: torch.Tensor) -> torch.Tensor:
    """Float32 keys `[heads, dim, tokens]` from the first `depths` `[heads, dim]` planes."""
    scales, words = _parts(store)
    bits = words.mT[..., None] >> torch.arange(32, dtype=torch.int32, device=store.device) & 1
    planes = torch.arange(PLANES, device=store.device)
    worth = (planes < depths[..., None]) * 0.5**planes
    values = torch.einsum("shdpbwi,hdp->hdsbwi", bits - 0.5, worth)
    return (values * scales.permute(1, 2, 0, 3)[..., None, None]).flatten(2)


def _parts(records: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales `[..., blocks]` and words `[..., planes, 2, blocks]` of `[..., RECORD_BYTES]`."""
    words = records[..., SCALE_BYTES:].view(torch.int32).unflatten(-1, (PLANES, 2, SEGMENT_BLOCKS))
    return records[..., :SCALE_BYTES].view(torch.float16), words
