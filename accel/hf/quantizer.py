"""Teaches `from_pretrained` to open packed checkpoints. Importing this module registers it.

That happens in the middle of transformers' own imports, so the rest of accel is imported late.
"""

import functools
from typing import Any

from transformers.quantizers.auto import (
    AutoHfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from accel.errors import AccelError

_Body: Any = object


@register_quantization_config("accel")
class AccelConfig(QuantizationConfigMixin):
    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


@register_quantizer("accel")
class AccelQuantizer(HfQuantizer):
    """Builds `_Packed` on top of the layers' quantizer, which may be a third-party one."""

    requires_calibration = True

    def __new__(cls, config: AccelConfig, **keywords: Any) -> Any:
        from accel.io.packing_config import PackingConfig

        packing = PackingConfig.read(config.to_dict())
        kind: Any = _PlainBody
        body_config = config
        if packing.body:
            other = AutoHfQuantizer.from_config(dict(packing.body), **keywords)
            kind, body_config = type(other), other.quantization_config
        quantizer = _combined(kind)(body_config, **keywords)
        quantizer.accel_config, quantizer.accel_packing = config, packing
        return quantizer


class _PlainBody(HfQuantizer):
    requires_calibration = True

    def _process_model_before_weight_loading(self, model: Any, **unused: Any) -> None:
        self._dtypes = {name: param.dtype for name, param in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> None:
        # transformers 5.17 treats renamed tensors, such as experts, as codes and casts none.
        for name, param in model.named_parameters():
            param.data = param.data.to(self._dtypes.get(name, param.dtype))


class _Packed(_Body):
    is_trainable = is_compileable = False

    def preprocess_model(self, model: Any, **keywords: Any) -> None:
        from accel.hf.packed_modules import PackedLoader

        super().preprocess_model(model, **keywords)
        self._loader = PackedLoader(model, keywords["checkpoint_files"], self.accel_packing)

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        super().postprocess_model(model, **keywords)
        model.config.quantization_config = self.accel_config
        self._loader.finish(model)
        del self._loader
        return model

    def is_serializable(self, *unused: Any, **more: Any) -> bool:
        # In transformers 5.17, a body's quantizer also asks this while the model loads.
        if hasattr(self, "_loader"):
            return False
        raise AccelError("a packed model cannot be saved; copy its folder")


@functools.cache
def _combined(body: type) -> Any:
    return type("AccelQuantizer", (_Packed, body), {})
