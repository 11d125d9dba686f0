"""Which charts a table gives, and their points."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bench.core.results import SPREAD, Row, Section, heading
from bench.report.saved import is_number

SPEED = "tokens_per_second"


class Point(NamedTuple):
    x: float
    median: float
    low: float
    high: float


class Chart(NamedTuple):
    """`x` and `y` are column names. Without an `x`, each series is one bar."""

    title: str
    x: str | None
    y: str
    series: dict[str, list[Point]]


class _Kind(NamedTuple):
    """A chart for each value of the `facets` columns, with a series for each value of `series`."""

    title: str
    x: str | None
    y: str
    series: str
    facets: Sequence[str] = ()


_KINDS = {
    "decoding": [_Kind("Decoding speed", "context", SPEED, "engine")],
    "prefill": [_Kind("Prompt speed", None, SPEED, "engine")],
    "passes": [_Kind("A pass's time", "tokens", "over_one_token", "engine")],
    "document": [_Kind("Decoding speed", None, SPEED, "engine")],
    "serving": [
        _Kind("Throughput", "concurrency", SPEED, "server"),
        _Kind("Decoding speed", "concurrency", f"decode_{SPEED}", "server"),
    ],
    "speculation": [_Kind("Decoding speed", None, SPEED, "engine", ["task"])],
    "sources": [_Kind("Acceptance", "slot", "share_accepted", "task", ["engine", "source"])],
    "drafters": [_Kind("Speed-up", None, "over_plain", "drafts")],
    "slots": [_Kind("Acceptance", "slot", "share_accepted", "drafts")],
    "divergence": [
        _Kind("Quality against the cache", "kv_bytes", "kl", "setting", ["position"]),
        _Kind("Quality against the weights", "weight_bytes", "kl", "setting", ["position"]),
    ],
    "screening": [_Kind("Quality against bytes", "total_bytes", "kl", "choice")],
    "races": [_Kind("Speed-up", None, "over_plain", "mix", ["context"])],
}


def charts_of(section: Section) -> Iterator[Chart]:
    for kind in _KINDS.get(section.name, ()):
        facets: defaultdict[str, dict[str, list[Point]]] = defaultdict(dict)
        for row in _by_slot(section.rows) if kind.x == "slot" else section.rows:
            if point := _point(row, kind):
                facet = "; ".join(f"{heading(key)} {row[key]}" for key in kind.facets if key in row)
                facets[facet].setdefault(str(row.get(kind.series, "")), []).append(point)
        for facet, series in facets.items():
            yield _chart(kind, facet, series)


def _chart(kind: _Kind, facet: str, series: dict[str, list[Point]]) -> Chart:
    x, places = kind.x, {point.x for points in series.values() for point in points}
    if x and len(places) == 1:
        facet = "; ".join(filter(None, [facet, f"{heading(x)} {min(places):,.0f}"]))
        x = None
    title = f"{kind.title}: {facet}" if facet else kind.title
    return Chart(title, x, kind.y, {name: sorted(points) for name, points in series.items()})


def _by_slot(rows: Sequence[Row]) -> Iterator[Row]:
    for row in rows:
        for column, share in row.items():
            if slot := re.fullmatch(r"slot_(\d{1,3})", column):
                yield row | {"slot": int(slot[1]), "share_accepted": share}


def _point(row: Row, kind: _Kind) -> Point | None:
    y = row.get(kind.y)
    values: list[Any] = [row.get(kind.x) if kind.x else 0]
    values += [y[key] if isinstance(y, dict) else y for key in SPREAD]
    is_drawn = all(is_number(value) and 0 <= value < math.inf for value in values)
    return Point._make(values) if is_drawn else None
