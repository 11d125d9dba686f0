"""Draft sources that need no files, by the names that `draft` takes."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from drafters.base import Source

SOURCES: "Registry[Source]" = Registry(
    {
        "lookup": "drafters.sources.lookup:Lookup",
        "ngram": "drafters.sources.ngram:Ngrams",
    }
)
