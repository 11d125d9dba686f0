"""A loaded model's layers, for early exits and blocks of masks, which run them directly."""

from collections.abc import Sequence
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.graphs.snapshot import Snapshot
from accel.hf.layers import FusedLayer, FusedNorm
from accel.hf.runtime import Runtime, runtime_of
from accel.probe.anatomy import Anatomy, probe_ids
from accel.runtime import kv_specs
from drafters.dflash.shape import Angles
from drafters.self_drafting.target import Layers
from kvcache.kernels import run_layer
from kvcache.store import KVStore

_TOKENS, _TOLERANCE = 4, 0.1


def layers_of(model: Any, feature: str) -> Layers:
    """For a model that has passed `accel.hf.trial.check_layers`."""
    runtime = runtime_of(model)
    if runtime.is_split:
        raise AccelError(f"{feature} does not go with a device_map over several devices")
    blocks, parts = runtime.blocks(), runtime.body._modules
    if not all(isinstance(block, FusedLayer) for block in blocks):
        raise AccelError(f"{feature} needs fused layers, without adapters, hooks or ACCEL_UNFUSED")
    if not isinstance(parts.get("norm"), FusedNorm) or "rotary_emb" not in parts:
        raise refusal(runtime.anatomy, feature)
    like, projections = runtime.like, [block.self_attn.projections for block in blocks]

    def angles(positions: torch.Tensor) -> Sequence[Angles]:
        cos, sin = (x[0].contiguous() for x in parts["rotary_emb"](like, positions[None]))
        return [own.angles(cos, sin) for own in projections]

    dim = runtime.model_spec.layers[0].head_dim
    layers = Layers([block.decoder for block in blocks], parts["norm"].norm, dim, angles)
    if are_untouched(runtime) and not _is_whole(runtime, layers):
        raise refusal(runtime.anatomy, feature)
    return layers


def are_untouched(runtime: Runtime) -> bool:
    """Whether no adapter or hook has changed what the embedding and the fused layers compute."""
    is_intact = all(isinstance(x, FusedLayer) and x.is_intact() for x in runtime.blocks())
    has_table = hasattr(runtime.model.get_input_embeddings(), "matrix")
    return is_intact and has_table and not Snapshot(runtime.body).obstacle


@torch.no_grad()
def _is_whole(runtime: Runtime, layers: Layers) -> bool:
    """Whether the model does nothing else, such as scaling its embeddings."""
    ids, specs = probe_ids(runtime.anatomy.config, _TOKENS).to(runtime.device), runtime.model_spec
    own, stock = (KVStore(kv_specs.exact_specs(specs), runtime.devices) for _ in range(2))
    inputs = {CACHE_KEYWORD: PagedCache(stock), "accel_is_prompt": True}
    expected = runtime.body(input_ids=ids[None], **inputs).last_hidden_state[0].float()
    x = runtime.module(runtime.anatomy.embedding).matrix.rows(ids)
    if not torch.equal(x, runtime.model.get_input_embeddings()(ids)):
        return False
    own.begin([_TOKENS], "prefill")
    for index, (cos, sin) in enumerate(layers.angles(torch.arange(_TOKENS, device=ids.device))):
        x = run_layer(layers.decoders[index], *own.operands(index), "prefill", x, cos, sin)
    return bool((layers.norm.reference(x) - expected).norm() < _TOLERANCE * expected.norm())


def refusal(anatomy: Anatomy, feature: str) -> AccelError:
    return AccelError(
        f"{feature} needs a model like Llama or a dense Qwen3, with a fixed RoPE scaling, and this "
        f"{anatomy.config.model_type!r} is not one"
    )
