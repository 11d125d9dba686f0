"""Sparse scans, by the names that `scan` takes."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from kvcache.sparse.index import KeyIndex

SCANS: "Registry[type[KeyIndex]]" = Registry(
    {
        "fathom": "kvcache.sparse.methods.fathom:Fathom",
    }
)
