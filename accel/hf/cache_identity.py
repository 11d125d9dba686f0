"""The weights and settings that a cache was made with."""

import itertools
import json
import re
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from accel.config.early_exit import ExitSettings
from accel.config.eviction import EvictSettings
from accel.config.kv import KVSettings
from accel.config.scan import ScanSettings
from accel.errors import AccelError
from accel.io.adapter_files import check_adapters
from accel.probe.anatomy import Anatomy
from accel.probe.model_spec import ModelSpec
from accel.probe.skeleton import is_stand_in
from accel.utils.digests import digest_of

# Fields of a config that change no key or value.
_INCIDENTAL = re.compile(r"name_or_path|use_cache|dtype|version|architectures|token_id|^output_")


@dataclass(frozen=True)
class CacheIdentity:
    """`weights` is the value of the model's `Checksum`."""

    weights: str
    model_spec: ModelSpec
    kv: KVSettings
    eviction: EvictSettings | None
    scan: ScanSettings | None
    early_exit: ExitSettings | None
    device: torch.device
    dtype: torch.dtype

    def check_settings(self, model: "CacheIdentity") -> None:
        """Refuses a model that would store or read tokens in another way."""
        if self.model_spec != model.model_spec:
            raise AccelError("the cache was made for a model of another shape")
        wanted = model.options()
        for name, value in self.options().items():
            if value != wanted[name]:
                raise AccelError(
                    f"the cache was made with {name}={value}, and this model has "
                    f"{name}={wanted[name]}; use accel.new_cache(model)"
                )

    def options(self) -> dict[str, Any]:
        """The settings, keyed by their `accel.load` option names."""
        options: dict[str, Any] = {"kv": None, "evict": "none", "scan": "none"}
        options["early_exit"] = "tide" if self.early_exit else "none"
        for settings in (self.kv, self.eviction, self.scan, self.early_exit):
            options |= asdict(settings) if settings else {}
        return options | {"device": self.device, "dtype": self.dtype}


class Checksum:
    """A hash of a base model's config and weights, and of the PEFT adapters that are active.

    Attributes:
        derived: what has been computed from the weights. It is emptied when they change.
    """

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        self._model, self._anatomy = model, anatomy
        self._base = base = model.get_submodule(anatomy.body)
        config = {k: v for k, v in base.config.to_dict().items() if not _INCIDENTAL.search(k)}
        self._config = json.dumps(config, sort_keys=True, default=str).encode()
        self._value: str | None = _digest(base, anatomy, self._config)
        self._adapters, self._adapted = "", list[Any]()
        self._names: tuple[str, ...] = ()
        self.derived: dict[Any, Any] = {}
        for module in base.modules():
            module.register_load_state_dict_post_hook(self._forget)

    @property
    def value(self) -> str:
        if (adapters := self._active_adapters()) != self._adapters:
            self._adapters = adapters
            self._forget()
        self._value = self._value or _digest(
            self._base, self._anatomy, self._config + adapters.encode()
        )
        return self._value

    def _active_adapters(self) -> str:
        """Every forward asks, so this is also where an adapter that PEFT has added is checked."""
        configs = vars(self._model).get("peft_config") or {}
        if (names := tuple(configs)) != self._names:
            check_adapters(configs.values())
            self._names = names
            self._adapted = [m for m in self._base.modules() if "base_layer" in m._modules]
        if not self._adapted:
            return ""
        # PEFT passes each row's adapter through a hook.
        hooks = (first := self._adapted[0])._forward_pre_hooks.values()
        if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks):
            raise AccelError("adapter_names is not supported; choose one adapter with set_adapter")
        return f"{first.active_adapters} {first.disable_adapters} {getattr(first, 'scaling', '')}"

    def _forget(self, *unused: Any) -> None:
        self._value = None
        self.derived.clear()


def _digest(module: nn.Module, anatomy: Anatomy, config: bytes) -> str:
    named = (module.named_parameters(anatomy.body), module.named_buffers(anatomy.body))
    working = [x for name, x in itertools.chain(*named) if not anatomy.is_idle(name)]
    working = [x for x in working if not is_stand_in(x)]
    # A tied table is a buffer of the head alone.
    counted, modules = {x.data_ptr() for x in working}, module.named_modules(prefix=anatomy.body)
    held = (
        m
        for name, own in modules
        if not anatomy.is_idle(name)
        for m in getattr(own, "matrices", ())
    )
    tied = (x for matrix in held for x in matrix.tensors() if x.data_ptr() not in counted)
    return digest_of((*working, *tied), config)
