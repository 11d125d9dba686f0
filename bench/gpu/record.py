"""The check's JSON: each part's outcome and rows, which may come from several runs."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from accel.errors import AccelError
from accel.io import staging
from bench.core import results
from bench.core.results import Row, Section
from bench.gpu import targets
from bench.gpu.parts import PARTS, SERVER
from bench.report.saved import read_run

BENCHMARK = "gpu-check"
# A partial part found no fault in the cases that it had time for.
PASSED, FAILED, PARTIAL, NOT_RUN = "passed", "failed", "partial", "not run"


@dataclass
class Record:
    """`outcomes` and `rows` are by part."""

    machine: Row
    settings: Row
    outcomes: dict[str, Row] = field(default_factory=dict)
    rows: dict[str, list[Row]] = field(default_factory=dict)

    def take_over(self, path: Path) -> None:
        """Starts from an earlier run's parts."""
        run = read_run(path)
        if run.benchmark != BENCHMARK or run.machine.get("gpu") != self.machine.get("gpu"):
            raise AccelError(f"{path} is from another card or kind of run; give another --output")
        found = {section.name: section.rows for section in run.sections}
        self.outcomes = {row["part"]: row for row in found.get("parts", ()) if row["part"] in PARTS}
        self.rows = {name: found.get(name, []) for name in self.outcomes}

    def outcome_of(self, name: str) -> str:
        return str(self.outcomes.get(name, {}).get("outcome", NOT_RUN))

    def write(self, path: Path) -> None:
        sections = [*self._summaries()[::-1], *self._parts(PARTS)]
        document = results.as_document(BENCHMARK, self.settings, sections, self.machine)
        staging.write_file(path, f"{json.dumps(document, indent=2)}\n".encode())

    def print(self, names: Collection[str]) -> None:
        """These parts' tables, and the summaries last, where the end of a log has them."""
        shown = [
            Section(x.name, x.title, [row for row in x.rows if _is_printed(row)])
            for x in self._parts(names)
        ]
        if shown and shown[-1].name == SERVER:
            # Timings and servers have different columns.
            both = shown.pop().rows
            shown.append(Section(SERVER, "Servers", [row for row in both if "ok" in row]))
            shown.append(Section(SERVER, "Their loads", [row for row in both if "ok" not in row]))
        rows = ({"part": name} | row for name in names for row in self.rows.get(name, ()))
        shown.append(Section("warnings", "Warnings", [row for row in rows if "warning" in row]))
        results.print_sections([x for x in (*shown, *self._summaries()) if x.rows], self.machine)

    def _parts(self, names: Collection[str]) -> list[Section]:
        return [Section(x, x.capitalize(), self.rows[x]) for x in names if self.rows.get(x)]

    def _summaries(self) -> list[Section]:
        judged = targets.summary(row for rows in self.rows.values() for row in rows)
        outcomes = [self.outcomes[name] for name in PARTS if name in self.outcomes]
        return [
            Section("targets", "The targets for an H100", judged),
            Section("parts", "Parts", outcomes),
        ]


def _is_printed(row: Row) -> bool:
    """Slower sweep configurations, missing baselines and passed tests go only into the JSON.

    Targets and warnings have tables of their own.
    """
    apart = {"refused", "unavailable", "target", "warning"}
    is_detail = row.get("is_best") is False or row.keys() & apart
    return not (is_detail or row.get("outcome") in (PASSED, "skipped")) or not row.get("ok", True)
