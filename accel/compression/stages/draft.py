"""The source of drafts, which `accel-bench tune` and `save_pretrained` store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from accel.compression.stage import Part, Report
from accel.config.draft import AUTO
from drafters.sources import SOURCES

if TYPE_CHECKING:
    from accel.io.bundle import Bundle


def is_storable(draft: str | None) -> bool:
    """A bundle must not choose what is downloaded, or read from elsewhere on the disk."""
    return draft == AUTO or draft in SOURCES


@dataclass(frozen=True)
class DraftPart(Part):
    name = "draft"

    draft: str

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        if not is_storable(draft := entry["settings"]["draft"]):
            raise ValueError(f"the draft {draft!r} may need a newer accel")
        return cls(draft)

    def entry(self) -> dict[str, Any]:
        return {"settings": {"draft": self.draft}}

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        return {"draft": part.draft if (part := cls.of(bundle)) else None}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if described["draft"]:
            yield "Draft", described["draft"]
