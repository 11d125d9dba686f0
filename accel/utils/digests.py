"""A hash of tensors that covers every byte, at memory speed."""

import hashlib
from collections.abc import Iterable

import torch

_BLOCK_BYTES = 4096


def digest_of(tensors: Iterable[torch.Tensor], start: bytes = b"") -> str:
    """Hashes the sums of blocks. That tells versions and damage apart, and stops no forger."""
    digest = hashlib.sha256(start)
    for tensor in tensors:
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 or data.data_ptr() % 8 else data
        whole = len(data) - len(data) % _BLOCK_BYTES
        if whole:
            sums = data[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
            digest.update(sums.cpu().numpy().data)
        digest.update(data[whole:].cpu().numpy().data)
    return digest.hexdigest()
