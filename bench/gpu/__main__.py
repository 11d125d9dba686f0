"""The command behind `scripts/gpu-check`."""

import json
import time
from collections.abc import Sequence
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Annotated

import torch
import typer

from accel.cli import terminal
from accel.errors import AccelError
from accel.io import staging
from bench.core import results
from bench.core.reporting import check_result
from bench.core.results import Row, Section
from bench.gpu.processes import Outcome, run_together
from bench.report.saved import read_run
from kvcache.kernels.gpu import tuning
from quant.kernels import backends

# These come first and run together. With a cold Triton cache they may need all of the time.
CHECKS = ("parity", "graphs", "replay", "disassembly")
# These run alone, each for its share of the time that is left.
TIMINGS = {"sweep": 20, "attention": 13, "packed": 7, "eviction": 3, "scan": 7, "decode": 20}
PARTS = [*CHECKS, *TIMINGS]
SWEPT = ["4/128/step", "2/128/step", "16/128/step", "4/128/block", "8/128/step", "2/128/block"]
OUTPUT = Path("gpu-check.json")

app = terminal.new_app("Check, tune and time the Triton kernels.")


@app.command()
def check(
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON.")] = OUTPUT,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run on the CPU, at tiny sizes.")
    ] = False,
    part: Annotated[
        list[str] | None, typer.Option(help=f"Only this one of {', '.join(PARTS)}. Repeatable.")
    ] = None,
    entry: Annotated[
        list[str] | None, typer.Option(help=f"Sweep this entry, such as {SWEPT[0]}. Repeatable.")
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Store the sweep's winners, before the timing.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=1, help="When to give up what is left.")] = 540,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the parts that the JSON has as passed.")
    ] = False,
) -> None:
    """Check, tune and time the Triton kernels. One failing part does not stop the others."""
    end = time.monotonic() + seconds
    _check_known("part", part or (), PARTS)
    _check_known("entry", entry or (), list(tuning.tables()[tuning.DEFAULT]))
    check_result(output)
    if tune and rehearse:
        raise AccelError("--tune needs a GPU: a rehearsal's times mean nothing")
    machine = _machine(rehearse)
    settings = {"rehearse": rehearse, "tune": tune, "seconds": seconds}

    sections = _passed_before(output, rehearse) if resume and output.exists() else []
    sections = sections or [Section("parts", "Parts", [])]
    outcomes = sections[0]
    left = [n for n in PARTS if n in (part or PARTS) and n not in (s.name for s in sections)]
    while left:
        names = [name for name in left if name in CHECKS] or left[:1]
        share = TIMINGS[names[0]] / sum(TIMINGS[n] for n in left) if names[0] in TIMINGS else 1
        limit, left = (end - time.monotonic()) * share, left[len(names) :]
        for name, outcome in run_together(names, rehearse, entry or SWEPT, limit).items():
            outcomes.rows.append(_outcome_row(name, outcome))
            sections.append(Section(name, name.capitalize(), outcome.rows))
            if tune and name == "sweep":
                _store_winners(outcome.rows)
        document = results.as_document("gpu-check", settings, sections, machine)
        staging.write_file(output, f"{json.dumps(document, indent=2)}\n".encode())

    shown = [Section(s.name, s.title, [r for r in s.rows if _is_printed(r)]) for s in sections]
    results.print_sections([s for s in (*shown[1:], outcomes) if s.rows], machine)
    typer.echo(f"Wrote {output}." + " A rehearsal's times mean nothing." * rehearse)
    raise typer.Exit(any(row["outcome"] == "failed" for row in outcomes.rows))


def _passed_before(output: Path, rehearse: bool) -> list[Section]:
    """The outcomes first, and then each part's rows."""
    run = read_run(output)
    if run.benchmark != "gpu-check" or run.settings.get("rehearse") != rehearse:
        raise AccelError(f"{output} is from another kind of run, so this one cannot resume it")
    outcomes, *parts = run.sections
    passed = {row["part"]: row for row in outcomes.rows if row["outcome"] == "passed"}
    kept = [section for section in parts if section.name in passed]
    return [Section(outcomes.name, outcomes.title, list(passed.values())), *kept]


def _check_known(option: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise AccelError(f"unknown {option} {unknown[0]!r}; choose from {', '.join(known)}")


def _machine(rehearse: bool) -> Row:
    if rehearse:
        return {"kernels": "triton, interpreted", "triton": metadata.version("triton")}
    has_gpu = torch.cuda.is_available()
    if reason := backends.missing_reason(torch.device("cuda")) if has_gpu else "there is none":
        raise AccelError(f"cannot use a GPU: {reason}. --rehearse runs on the CPU")
    gpu = torch.cuda.get_device_name()
    return {"kernels": backends.TRITON, "triton": metadata.version("triton"), "gpu": gpu}


def _outcome_row(name: str, outcome: Outcome) -> Row:
    is_late = outcome.code is None
    # A sweep does what its time allows.
    has_ended = outcome.code == 0 or (is_late and name == "sweep" and bool(outcome.rows))
    word = "passed" if has_ended and all(row.get("ok", True) for row in outcome.rows) else "failed"
    typer.echo(f"{name} {word}" + (f"\n{outcome.log}" if word == "failed" else ""), err=True)
    note = "out of time" if is_late else None
    return {"part": name, "outcome": word, "seconds": outcome.seconds, "note": note}


def _store_winners(rows: Sequence[Row]) -> None:
    names = [field.name for field in fields(tuning.Config)]
    winners = {
        row["entry"]: tuning.Config(*(row[name] for name in names))
        for row in rows
        if row.get("is_best")
    }
    tuning.store(tuning.chip_of(torch.device("cuda")), winners)


def _is_printed(row: Row) -> bool:
    """Slower sweep configurations, missing baselines and passed tests go only into the JSON."""
    is_detail = row.get("is_best") is False or "refused" in row or "unavailable" in row
    is_detail = is_detail or row.get("outcome") == "passed"
    return not is_detail or not row.get("ok", True)


if __name__ == "__main__":
    terminal.run(app, "gpu-check")
