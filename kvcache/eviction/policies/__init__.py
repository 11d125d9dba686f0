"""Eviction policies, by the names that `evict` takes."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from kvcache.eviction.policy import Policy

POLICIES: "Registry[type[Policy]]" = Registry(
    {
        "kvzap": "kvcache.eviction.policies.kvzap:KVzap",
        "kvzap-linear": "kvcache.eviction.policies.kvzap:LinearKVzap",
        "kvpop": "kvcache.eviction.policies.kvpop:KVpop",
        "kvpop-delayed": "kvcache.eviction.policies.kvpop:DelayedKVpop",
        "snapkv": "kvcache.eviction.policies.snapkv:SnapKV",
        "window": "kvcache.eviction.policies.window:Window",
        "key-norm": "kvcache.eviction.policies.key_norm:KeyNorm",
    }
)
