"""Records what a skeleton's layers ask of attention, of the cache and of their weights."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, LlamaModel
from transformers.pytorch_utils import Conv1D

from accel.probe.skeleton import use_attention

# Later versions of transformers renamed the argument, and warn about the old name.
CACHE_KEYWORD = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
# The tables behind a mask are made this long, so that a late row of it can be asked for.
MASK_COLUMNS = 1 << 20
_NAME = "accel_probe"
_tracer: ContextVar["Tracer"] = ContextVar("tracer")


@dataclass
class AttentionCall:
    """One call of the attention function. Its tensors are `[batch, their heads, tokens, dim]`.

    Attributes:
        mask: the arguments that transformers made the mask from. None if the model made its own.
        cached: what the cache was given since the call before.
        before, after: the linear layers that ran since that, and after the call, by name.
    """

    module: str
    hidden: torch.Tensor | None
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    options: dict[str, Any]
    mask: dict[str, Any] | None
    cached: tuple[torch.Tensor, ...]
    before: list[str]
    after: list[str] = field(default_factory=list)


class Tracer:
    """Attention gives each token its own value, so a token's keys depend on no other token.

    Attributes:
        outputs: the type of what each module that ran returned, by its name.
        recurrent: the modules that keep a state in the cache, and the index of their layer there.
        read_directly: the modules whose `.weight` is used beyond their own product or lookup.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        use_attention(model, _NAME)
        self.calls: list[AttentionCall] = []
        self.outputs: dict[str, Any] = {}
        self.recurrent: dict[str, int] = {}
        self.read_directly: set[str] = set()
        self._masks: dict[int, dict[str, Any]] = {}
        self._running: list[tuple[str, torch.Tensor | None]] = []
        self._cached: tuple[torch.Tensor, ...] = ()
        self._linears: list[str] = []

    def new_cache(self) -> Any:
        return _Cache(config=self.model.config)

    @torch.no_grad()
    def run(self, ids: torch.Tensor, cache: Any, **inputs: Any) -> list[AttentionCall]:
        self.calls, self._running, token = [], [], _tracer.set(self)
        try:
            self.model(input_ids=ids, use_cache=True, **{CACHE_KEYWORD: cache}, **inputs)
        finally:
            _tracer.reset(token)
        cache.seen += ids.shape[1]
        return self.calls

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        """Without this, calls have no names."""
        modules = dict(self.model.named_modules())
        kinds = nn.Linear | nn.Embedding
        weights = {id(m.weight): name for name, m in modules.items() if isinstance(m, kinds)}
        with ExitStack() as hooks, _WeightUses(weights, self):
            for name, module in modules.items():
                enter = module.register_forward_pre_hook(
                    partial(self._enter, name), with_kwargs=True
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def _enter(self, name: str, module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        self._running.append((name, first_input(arguments, keywords)))
        if isinstance(module, nn.Linear | Conv1D):
            self._linears.append(name)
            if self.calls and any(self.calls[-1].module == outer for outer, _ in self._running):
                self.calls[-1].after.append(name)

    def _leave(self, name: str, module: Any, arguments: Any, output: Any) -> None:
        self.outputs[name] = type(output)
        self._running.pop()

    def _note_state(self, layer: int) -> None:
        self.recurrent |= {name: layer for name, _ in self._running[-1:]}


def first_input(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The hidden states that a layer or its attention is called with."""
    return arguments[0] if arguments else keywords.get("hidden_states")


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    tracer = _tracer.get()
    name, hidden = tracer._running[-1] if tracer._running else ("", None)
    mask = tracer._masks.get(_address(attention_mask))
    call = (name, hidden, query, key, value, options, mask, tracer._cached, tracer._linears)
    tracer.calls.append(AttentionCall(*call))
    tracer._cached, tracer._linears = (), []
    own = value[:, :, -query.shape[2] :].repeat_interleave(query.shape[1] // value.shape[1], 1)
    return own.transpose(1, 2).contiguous(), None


def _mask(batch_size: int, q_length: int, **arguments: Any) -> torch.Tensor:
    mask = torch.zeros(batch_size, 1, q_length, q_length)
    _tracer.get()._masks[_address(mask)] = arguments | {"tensor": mask}
    return mask


def _address(mask: Any) -> int:
    """The same for a slice of the mask."""
    return mask.untyped_storage().data_ptr() if isinstance(mask, torch.Tensor) else 0


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


class _Cache(DynamicCache):
    """Hands K and V through, as the host's cache does."""

    seen = 0

    def update(self, key_states: Any, value_states: Any, *more: Any, **named: Any) -> Any:
        tracer = _tracer.get()
        tracer._cached, tracer._linears = (key_states, value_states), []
        return key_states, value_states

    def update_conv_state(self, states: Any, layer_idx: int, *more: Any, **named: Any) -> Any:
        _tracer.get()._note_state(layer_idx)
        return super().update_conv_state(states, layer_idx, *more, **named)

    def update_recurrent_state(self, states: Any, layer_idx: int, *more: Any, **named: Any) -> Any:
        _tracer.get()._note_state(layer_idx)
        return super().update_recurrent_state(states, layer_idx, *more, **named)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def get_mask_sizes(self, *unused: Any) -> tuple[int, int]:
        return MASK_COLUMNS, 0


class _WeightUses(TorchFunctionMode):
    """Reading a weight's dtype, device or shape does not count."""

    def __init__(self, owners: dict[int, str], tracer: Tracer) -> None:
        super().__init__()
        self._owners, self._tracer = owners, tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        owners = {self._owners[id(x)] for x in tree_leaves((args, kwargs)) if id(x) in self._owners}
        if owners and any(isinstance(x, torch.Tensor) for x in tree_leaves(result)):
            own = {self._tracer._running[-1][0]} if func in (F.linear, F.embedding) else set()
            self._tracer.read_directly |= owners - own
        return result
