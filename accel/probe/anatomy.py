"""Probes a config: each layer's spec, and the modules that a host has to wrap."""

import copy
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations import hub_kernels
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError, first_line
from accel.probe import configs, skeleton
from accel.probe.attention import UnsupportedError, Use, layers_of, padded_size, shape_of
from accel.probe.experts import ExpertLayout
from accel.probe.model_spec import ModelSpec, window_within
from accel.probe.trace import AttentionCall, Tracer
from kvcache.calibration.rope import Rope

_TOKENS = 5
STATE_FIELDS = ("conv_states", "recurrent_states")


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Modules are given by name.

    Attributes:
        kind: the model's class, if it is not the one that the config names.
        ropes: each layer's RoPE, if it has one.
        body: the model without its head.
        blocks: the list of decoder layers, if there is a single one.
        matrices: the linear layers and tables that our kernels can take, with their shapes. The
            model computes with the `.weight` of the others.
        recurrent: the modules that keep a state instead of K and V, with their empty cache layers.
        skippable: those of them that a probe can bypass.
        idle: the parts that text never runs, such as a vision tower.
        buffers: the tables that the model computes itself, in float32.
        outline: `outline_of` each module inside the decoder layers.
        follows_positions: whether `position_ids` alone place a token, so sequences can share a row.
        limit: the most tokens that can run at all. A model with RoPE may pass its context.
    """

    config: Any
    kind: Any
    spec: ModelSpec
    uses: tuple[Use, ...]
    ropes: tuple[Rope | None, ...]
    body: str
    blocks: str | None
    embedding: str
    head: str
    matrices: dict[str, tuple[int, int]]
    experts: dict[str, ExpertLayout]
    recurrent: dict[str, Any]
    skippable: frozenset[str]
    idle: tuple[str, ...]
    buffers: dict[str, torch.Tensor]
    outline: dict[str, dict[str, Any]]
    follows_positions: bool
    limit: int | None

    def __deepcopy__(self, memo: Any) -> "Anatomy":
        return self

    def is_idle(self, name: str) -> bool:
        return any(holds(part, name) for part in self.idle)


@dataclass(frozen=True)
class _Key:
    text: str
    kind: Any
    config: Any = field(compare=False)


def anatomy_of(config: Any, kind: Any = None) -> Anatomy:
    """Takes a transformers config, and refuses one that accel would run wrongly."""
    configs.auto_class(config := copy.deepcopy(config))
    vars(config).pop("quantization_config", None)
    config.name_or_path = ""
    return _probed(_Key(config.to_json_string(use_diff=False), kind, config))


@contextmanager
def trial_run(config: Any) -> Iterator[None]:
    """Runs on the CPU, and turns any failure into a refusal of the model."""
    # These make transformers take its PyTorch path, and not warn of it. Older versions would call
    # flash-linear-attention's and Mamba's CUDA kernels on any device, if they are installed.
    flags: Any = {f"is_torchdynamo_{name}": lambda: True for name in ("exporting", "compiling")}
    torch_paths = mock.patch.multiple(hub_kernels, create=True, **flags)
    try:
        with torch_paths, torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
            yield
    except Exception as error:  # a model's own code may raise anything
        reason = first_line(error)
        reason = reason if isinstance(error, UnsupportedError) else f"a trial run fails: {reason}"
        raise AccelError(f"this {config.model_type!r} model is not supported: {reason}") from error


def holds(outer: str, inner: str) -> bool:
    """Whether the module of the first name is the second, or contains it."""
    return not outer or inner == outer or inner.startswith(f"{outer}.")


def outline_of(module: Any) -> dict[str, Any]:
    """Its class, and the numbers that its forward may read."""
    numbers = {k: x for k, x in vars(module).items() if type(x) in (int, float) and k[0] != "_"}
    return numbers | {"class": type(module), "chunk_size": None}


def probe_ids(config: Any, count: int) -> torch.Tensor:
    """`[count]` ordinary tokens. Special ones lie at either end of a vocabulary."""
    size = configs.text_config(config).vocab_size
    return (size // 3 + torch.arange(count, device="cpu")) % size


def states_of(layer: Any) -> Iterator[torch.Tensor]:
    """The states in one of transformers' cache layers, each `[batch, ...]`."""
    for name in STATE_FIELDS:
        yield from (state for state in vars(layer).get(name, {}).values() if state is not None)


@functools.lru_cache(64)
def _probed(key: _Key) -> Anatomy:
    with trial_run(key.config):
        return _measure(key.config, key.kind)


def _measure(config: Any, kind: Any) -> Anatomy:
    model, context = skeleton.build(config, kind), configs.context_of(config)
    modules, stored = dict(model.named_modules(remove_duplicate=False)), model.state_dict().keys()
    buffers = {name: x.clone() for name, x in model.named_buffers() if name not in stored}
    tracer, ids = Tracer(model), probe_ids(config, _TOKENS)[None]
    _check_classes(modules, cache := tracer.new_cache())
    with tracer.following_modules():
        calls = tracer.run(ids, cache)
        tracer.run(ids[:, :1], cache)
    if not calls or any(call.keys.shape[2] != _TOKENS for call in calls):
        raise UnsupportedError("its text does not attend through transformers' AttentionInterface")

    layers, uses = layers_of(calls, modules)
    has_window = hasattr(type(configs.text_config(config)), "sliding_window") and any(
        cache.is_sliding
    )
    if has_window and not any(layer.window for layer in layers):
        raise UnsupportedError(
            "transformers gives it a sliding window in decoding, but not in prompts"
        )
    unreached = [x.window for x in layers if x.window and not window_within(x.window, context)]
    layers = [
        replace(x, window=None, is_chunked=False) if x.window in unreached else x for x in layers
    ]
    state_bytes = sum(state.nbytes for layer in cache.layers for state in states_of(layer))
    body, names = _body_of(tracer, calls), {id(m): name for name, m in model.named_modules()}
    recurrent, blocks = (
        _recurrent_of(tracer, calls),
        _blocks_of(modules, calls, configs.text_config(config)),
    )
    skippable = frozenset(name for name in recurrent if tracer.outputs[name] is torch.Tensor)
    for name in skippable:
        skeleton.bypass(modules[name])
    return Anatomy(
        config=config,
        kind=kind,
        spec=ModelSpec(configs.text_config(config).model_type, context, tuple(layers), state_bytes),
        uses=tuple(uses),
        ropes=_ropes_of(tracer, ids, uses, configs.fixed_rope_length(config) or context),
        body=body,
        blocks=blocks,
        embedding=names[id(model.get_input_embeddings())],
        head=names[id(model.get_output_embeddings())],
        matrices={
            name: shape_of(modules[name])
            for name in modules
            if name in tracer.outputs.keys() - tracer.read_directly and _is_matrix(modules[name])
        },
        experts={
            name: x
            for name in modules
            if name in tracer.outputs and (x := ExpertLayout.of(modules[name]))
        },
        recurrent=recurrent,
        skippable=skippable,
        idle=_idle_parts(modules, body, tracer),
        buffers=buffers,
        outline={
            name: outline_of(m) for name, m in modules.items() if blocks and holds(blocks, name)
        },
        follows_positions=_follows_positions(tracer, ids, context),
        limit=context
        if _run_at(tracer, ids, context + 2) is None
        else min(unreached, default=None),
    )


def _check_classes(modules: Mapping[str, Any], cache: Any) -> None:
    sources = {sys.modules[type(module).__module__] for module in modules.values()}
    if not any("ALL_ATTENTION_FUNCTIONS" in vars(source) for source in sources):
        raise UnsupportedError("it does not attend through transformers' AttentionInterface")
    for layer in cache.layers:
        if hasattr(layer, "update_compressed_states") or hasattr(layer, "update_indexer"):
            raise UnsupportedError("its attention has a sparse indexer or a compressed cache")


def _is_matrix(module: Any) -> bool:
    is_table = isinstance(module, nn.Embedding) and module.max_norm is None
    return is_table or isinstance(module, nn.Linear) or type(module) is Conv1D


def _body_of(tracer: Tracer, calls: Sequence[AttentionCall]) -> str:
    """The outermost module that holds all attention and returns hidden states."""
    for name in sorted(tracer.outputs, key=len):
        fields = getattr(tracer.outputs[name], "__dataclass_fields__", ())
        if name and "last_hidden_state" in fields and all(holds(name, x.module) for x in calls):
            return name
    raise UnsupportedError("it has no base model that returns hidden states")


def _blocks_of(
    modules: Mapping[str, Any], calls: Sequence[AttentionCall], config: Any
) -> str | None:
    for name, module in modules.items():
        is_whole = isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers
        if is_whole and all(holds(name, call.module) for call in calls):
            return name
    return None


def _recurrent_of(tracer: Tracer, calls: Sequence[AttentionCall]) -> dict[str, Any]:
    found, empty = tracer.recurrent, tracer.new_cache().layers
    if any(holds(name, call.module) for name in found for call in calls):
        raise UnsupportedError("its attention keeps a recurrent state besides K and V")
    outermost = (name for name in found if sum(holds(other, name) for other in found) == 1)
    return {name: empty[found[name]] for name in outermost}


def _idle_parts(modules: Mapping[str, Any], body: str, tracer: Tracer) -> tuple[str, ...]:
    parts = (name for name in modules if name and name.rpartition(".")[0] in ("", body))
    unused = (name for name in parts if not any(holds(name, ran) for ran in tracer.outputs))
    return tuple(name for name in unused if next(modules[name].parameters(), None) is not None)


def _ropes_of(
    tracer: Tracer, ids: torch.Tensor, uses: Sequence[Use], length: int
) -> tuple[Rope | None, ...]:
    """Runs one token at several positions, which changes only how its keys are rotated."""
    positions = Rope.probe_positions(length)
    rows = ids[:, :1].expand(len(positions), 1)
    calls = tracer.run(rows, tracer.new_cache(), position_ids=positions[:, None])
    ropes = []
    for call, use in zip(calls, uses, strict=True):
        if use.is_first:
            keys = (torch.cat(call.cached, 3) if use.expansion else call.keys)[:, :, 0]
            keys = F.pad(keys, (0, padded_size(keys.shape[2]) - keys.shape[2]))
            ropes.append(Rope.measure(keys, positions))
    return tuple(ropes)


def _follows_positions(tracer: Tracer, ids: torch.Tensor, context: int) -> bool:
    """Llama 4 scales queries by the cache's length, and RoBERTa's positions do not start at 0."""
    positions = torch.arange(_TOKENS)[None]
    given = _run_at(tracer, ids, max(0, context - _TOKENS), position_ids=positions)
    default = _run_at(tracer, ids, 0)
    return given is not None and default is not None and torch.equal(given, default)


def _run_at(tracer: Tracer, ids: torch.Tensor, length: int, **inputs: Any) -> torch.Tensor | None:
    """All queries after a cache of this length, or None if a table of positions ends before."""
    (cache := tracer.new_cache()).seen = length
    try:
        return torch.cat([call.queries.flatten() for call in tracer.run(ids, cache, **inputs)])
    except (IndexError, RuntimeError):
        return None
