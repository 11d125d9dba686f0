"""Notices changes to a model that a graph would not follow. It follows weights written in place."""

import operator
from typing import Any

import torch
from torch.nn.modules import module as every_module

# Their hooks and forwards compute with tensors alone, or do nothing unless they are asked to.
_TRUSTED = ("accel.", "transformers.", "compressed_tensors.")


class Snapshot:
    """The attributes, hooks and tensors of a model's modules.

    Attributes:
        obstacle: why no graph can stand for this model's forward, if none can.
    """

    def __init__(self, body: Any) -> None:
        modules = dict(body.named_modules())
        tables: list[Any] = [
            every_module._global_forward_hooks,
            every_module._global_forward_pre_hooks,
        ]
        callbacks = [("every module", hook) for hooks in tables for hook in hooks.values()]
        for name, module in modules.items():
            own = vars(module)
            tables += [own, module._parameters, module._buffers, module._modules]
            # PEFT keeps an adapter's scale in one.
            tables += [x for key, x in own.items() if type(x) is dict and key[0] != "_"]
            # The base model's own hooks run outside the graph.
            if name:
                tables += (hooks := (module._forward_hooks, module._forward_pre_hooks))
                callbacks += [(name, hook) for table in hooks for hook in table.values()]
                callbacks += [(name, own["forward"])] if "forward" in own else []
        configs = {id(x): x for m in modules.values() if (x := vars(m).get("config")) is not None}
        tables += [vars(config) for config in configs.values() if hasattr(config, "__dict__")]
        foreign = next((name for name, function in callbacks if not _is_trusted(function)), None)
        self.obstacle = foreign and f"{foreign} has a hook or a replaced forward"
        self._filled, self._empty = [x for x in tables if x], [x for x in tables if not x]
        self._copies = list(map(dict, self._filled))
        self._tensors = [*body.parameters(), *body.buffers()]
        self._addresses = list(map(_ADDRESS, self._tensors))
        # A replay that has started must not read memory that was given back.
        self._storages = [x.untyped_storage() for x in self._tensors]

    def is_stale(self) -> bool:
        """It runs at every step, so it has no loop in Python: 0.2 ms for 36 layers."""
        try:
            is_same = self._filled == self._copies and not any(self._empty)
        except (RuntimeError, ValueError):  # two different tensors or arrays were compared
            return True
        return not is_same or list(map(_ADDRESS, self._tensors)) != self._addresses

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, self._tensors))


_ADDRESS, _REQUIRES_GRAD = operator.methodcaller("data_ptr"), operator.attrgetter("requires_grad")


def _is_trusted(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_TRUSTED)
