"""SGLang's own CPU platform needs its AMX kernels. This one takes the plain PyTorch paths."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from accel.sglang import BLOCKS_BACKEND, NAME


class PortableCPU(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in (NAME.upper(), "DFLASH", "EAGLE", "EAGLE3")

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return BLOCKS_BACKEND

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == BLOCKS_BACKEND

    def get_speculative_cache_locs_fn(self) -> Any:
        # Imported late: SGLang creates its platform while it is still being imported.
        from accel.sglang.cpu.fallbacks import block_slots

        return block_slots
