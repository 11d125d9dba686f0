"""Has SGLang's model return the aux hidden states that a block drafter reads."""

import pkgutil
from contextlib import suppress
from typing import Any

from accel.errors import AccelError
from accel.sglang import native
from accel.sglang.plan import Plan

# Where a model has only the second, that is equivalent.
_METHODS = ("set_dflash_layers_to_capture", "set_eagle3_layers_to_capture")


def capture(layer_ids: list[int], runner: Any) -> None:
    """A hook. It runs before CUDA graph capture, so that graphs output the aux hidden states."""
    getattr(runner.model, _method_of(type(runner.model)))(layer_ids)
    layers = [m for m in runner.model.modules() if type(m).__name__ == "Gemma3DecoderLayer"]
    # SGLang captures only the last branch of these layers, without the residual stream.
    for index in layer_ids if layers else ():
        layers[index].register_forward_hook(_add_residual)
        layers[index + 1].register_forward_pre_hook(_copy_input, with_kwargs=True)


def check(plan: Plan, given: Any) -> dict[str, Any]:
    """For the launcher."""
    if (path := native.class_path(plan, given)) is None:
        raise _refusal("transformers fallback")
    # The module may need the scheduler's hooks, and `capture` will check it there.
    with suppress(ImportError):
        if path:
            _method_of(pkgutil.resolve_name(path))
    return {}


def _add_residual(layer: Any, args: Any, output: tuple[Any, Any]) -> tuple[Any, None]:
    return output[0] + output[1], None


def _copy_input(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The layer adds to its input in place."""
    return args, kwargs | {"hidden_states": kwargs["hidden_states"].clone()}


def _method_of(kind: type) -> str:
    if found := next((name for name in _METHODS if hasattr(kind, name)), None):
        return found
    raise _refusal(kind.__name__)


def _refusal(model: str) -> AccelError:
    return AccelError(f"SGLang's {model} does not capture layers for a drafter; use --draft ngram")
