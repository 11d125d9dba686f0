"""Random scorers, and stock transformers with the evicted tokens masked."""

import gc
from dataclasses import replace

import torch
import torch.nn.functional as F
import transformers

import accel
from accel.compression.stages.eviction import EvictionPart
from accel.config.eviction import EvictSettings
from accel.hf.model import runtime_of, use_parts
from kvcache.eviction.policies import POLICIES
from kvcache.eviction.policies.kvpop import _start
from kvcache.eviction.policy import Tokens
from tests import tiny


def random_policy(name, model_spec, hidden):
    layers, heads = model_spec.windows.count(None), model_spec.layers[0].kv_heads
    if name.startswith("kvpop"):
        start = _start(
            layers, heads, 2 * model_spec.layers[0].head_dim, POLICIES[name].feature_size, 16
        )
        return POLICIES[name]({k: x + torch.randn_like(x) / 8 for k, x in start.items()})
    if name.startswith("kvzap"):
        shapes = {"first": (1, 9, hidden), "first_bias": (1, 9), "last": (heads, 9)}
        shapes["last_bias"] = (heads,)
        return POLICIES[name]({k: torch.randn(layers, *shape) / 4 for k, shape in shapes.items()})
    return POLICIES[name]()


def evicting(source, policy, keep=None, kv_budget=None, recent=16, **options):
    """`policy` is one, or the name of a random one."""
    model = accel.load(source, device="cpu", recent=recent, **options)
    if isinstance(policy, str):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            policy = random_policy(policy, runtime_of(model).model_spec, model.config.hidden_size)
    settings = EvictSettings("window", keep, kv_budget, 4, recent)
    use_parts(model, replace(runtime_of(model).parts, eviction=EvictionPart(settings, policy)))
    return model


def watched_cache(model):
    """A cache of one sequence, and a list that gets each pass's tokens and the keys it read."""
    cache, passes = accel.new_cache(model), []
    store, commit = cache.store, cache.store.commit

    def snapshot(*given):
        keys = {}
        for index in store._places:
            layer, batch = store.operands(index)
            keys[index] = [
                layer.keys.get(*batch.pool_places(0, head, torch.arange(length + store.counts[0])))
                for head, length in enumerate(batch.lengths[0].tolist())
            ]
        passes.append((range(store.lengths[0], store.lengths[0] + store.counts[0]), keys))
        commit(*given)

    store.commit = snapshot
    return cache, passes


@torch.no_grad()
def masked(source, ids, passes, scaled_queries=None):
    """One dense pass, in which each query sees only the keys that its own pass had.

    Returns the logits, the evicting layers' `Tokens`, and their masks `[layers, heads, n, n]`.
    The list `scaled_queries` gets each such layer's `[query_heads, n, dim]`.
    """
    seen, masks, hidden = [], [], []

    def attention(module, queries, keys, values, unused, scaling=None, sliding_window=None, **more):
        age = torch.arange(keys.shape[2])[:, None] - torch.arange(keys.shape[2])
        mask = ((age >= 0) & (age < (sliding_window or len(age)))).repeat(keys.shape[1], 1, 1)
        if module.layer_idx in passes[0][1]:
            for tokens, held in passes:
                for head, own in enumerate(held[module.layer_idx]):
                    distances, places = torch.cdist(own.double(), keys[0, head].double()).min(1)
                    assert distances.max() < 1e-2 and len(places.unique()) == len(own)
                    is_held = torch.zeros(len(age), dtype=torch.bool).index_fill(0, places, True)
                    mask[head, tokens.start : tokens.stop] &= is_held
            seen.append((hidden[-1][0], keys[0].transpose(0, 1), values[0].transpose(0, 1)))
            masks.append(mask)
            if scaled_queries is not None:
                scaled_queries.append(queries[0] * scaling)
        mask = mask.repeat_interleave(queries.shape[1] // len(mask), 0)
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous(), None

    def keep_input(module, given, named):
        hidden.append(given[0] if given else named["hidden_states"])

    transformers.AttentionInterface.register("masked", attention)
    plain = tiny.plain(source)
    plain.set_attn_implementation("masked")
    for module in plain.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(keep_input, with_kwargs=True)
    logits = plain(ids, use_cache=False).logits
    return logits, Tokens(*map(torch.stack, zip(*seen, strict=True))), torch.stack(masks)


def reachable_bytes(cache):
    """Of every tensor that the cache refers to, apart from the model's scorer and transforms."""
    storages, pending = {}, [cache]
    skipped = {id(cache.store.policy), *map(id, cache.store.specs)}
    while pending:
        item = pending.pop()
        if id(item) in skipped or callable(item):
            continue
        skipped.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(item)
    return sum(storages.values())
