"""The weights and settings that a cache was made with."""

import hashlib
import itertools
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from accel.errors import AccelError
from accel.geometry import Geometry
from accel.options import EvictSettings, KVSettings

_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Origin:
    """`weights` is their `checksum`. `scan` has its bits, its keys and where it starts."""

    weights: str
    geometry: Geometry
    kv: KVSettings
    eviction: EvictSettings | None
    scan: tuple[float, int, int] | None
    device: torch.device
    dtype: torch.dtype

    def check_settings(self, model: "Origin") -> None:
        """Refuses a model that would store or read tokens in another way."""
        if self.geometry != model.geometry:
            raise AccelError("the cache was made for a model of another shape")
        wanted = model._options()
        for name, value in self._options().items():
            if value != wanted[name]:
                raise AccelError(
                    f"the cache was made with {name}={value}, and this model has "
                    f"{name}={wanted[name]}; use accel.new_cache(model)"
                )

    def _options(self) -> dict[str, Any]:
        """By the names that `accel.load` gives them."""
        eviction = asdict(self.eviction) if self.eviction else {}
        scan = dict(zip(("scan_bits", "scan_keys", "scan_from"), self.scan or (), strict=False))
        methods = {"kv": None, "evict": "none", "scan": "fathom" if scan else "none"}
        place = {"device": self.device, "dtype": self.dtype}
        return methods | asdict(self.kv) | eviction | scan | place


def checksum(module: nn.Module) -> str:
    """Covers every byte of the weights, and sums them first so as to run at the speed of memory."""
    digest = hashlib.sha256()
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        data = tensor.detach().reshape(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        whole = len(data) - len(data) % _BLOCK_BYTES
        if whole:
            sums = data[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
            digest.update(sums.cpu().numpy().data)
        digest.update(data[whole:].cpu().numpy().data)
    return digest.hexdigest()
