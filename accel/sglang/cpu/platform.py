"""SGLang's own CPU platform needs its AMX kernels. This one takes the plain PyTorch paths."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from accel.sglang import NAME


class PortableCPU(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == NAME.upper()
