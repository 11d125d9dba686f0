"""The command behind `scripts/gpu-check`."""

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
from bench.core import devices
from bench.core.reporting import check_result
from bench.core.results import Row
from bench.gpu import parts
from bench.gpu.parts import PARTS, SERVER
from bench.gpu.processes import STOPPED_EARLY, Outcome, run_together
from bench.gpu.record import FAILED, NOT_RUN, PARTIAL, PASSED, Record
from bench.gpu.server.cases import CASES, kept_rows
from kvcache.kernels.gpu import tuning
from quant.kernels import backends

SWEPT = ["4/128/step", "2/128/step", "16/128/step", "4/128/block", "8/128/step", "2/128/block"]
OUTPUT = Path("gpu-check.json")

app = terminal.new_app("Check and time accel on a GPU.")


@app.command()
def check(
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON.")] = OUTPUT,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run on the CPU, at tiny sizes.")
    ] = False,
    part: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Run only this one of {', '.join(PARTS)}, and keep the others' rows. Repeatable."
        ),
    ] = None,
    entry: Annotated[
        list[str] | None, typer.Option(help=f"Sweep this entry, such as {SWEPT[0]}. Repeatable.")
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(help=f"Measure only this server, of {', '.join(CASES)}. Repeatable."),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Sweep first, and store the winners.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=1, help="When to give up what is left.")] = 570,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run only the parts that have not passed.")
    ] = False,
) -> None:
    """Check and time accel on a GPU. One failing part does not stop the others."""
    end = time.monotonic() + seconds
    _check_known("part", part or (), list(PARTS))
    _check_known("entry", entry or (), list(tuning.tables()[tuning.DEFAULT]))
    _check_known("case", case or (), list(CASES))
    if case and SERVER not in (part or ()):
        raise AccelError(f"--case goes with --part {SERVER}")
    check_result(output)
    if tune and rehearse:
        raise AccelError("--tune needs a GPU: a rehearsal's times mean nothing")
    record = Record(_machine(rehearse), {"rehearse": rehearse, "tune": tune, "seconds": seconds})
    if (part or resume) and output.exists():
        record.take_over(output)
    asked = part or [name for name in PARTS if name != SERVER or name in record.outcomes]
    names = [name for name in PARTS if name in asked or (tune and name == "sweep")]
    if resume:
        # The server part may have passed with only some of its cases.
        names = [name for name in names if record.outcome_of(name) != PASSED or name == SERVER]
        # What has had no turn yet goes first, or a part that never ends would keep it from one.
        names.sort(key=lambda name: record.outcome_of(name) != NOT_RUN)
    names.sort(key=lambda name: not (tune and name == "sweep"))

    def save(name: str, rows: list[Row]) -> None:
        """A server takes minutes to measure, so its rows are saved as they come."""
        if name == SERVER:
            record.outcomes[name], record.rows[name] = {"part": name, "outcome": PARTIAL}, rows
            record.write(output)

    # A rehearsal's interpreted parts would only slow each other down.
    groups = [[name] for name in names] if rehearse else parts.turns(names)
    for index, group in enumerate(groups):
        left = end - time.monotonic()
        limit = left if rehearse else parts.limit_of(groups[index:], left, is_first=not index)
        earlier: dict[str, list[Row]] = {name: [] for name in group}
        keys = (case or []) if SERVER in group else entry or SWEPT
        if SERVER in group and (resume or case):
            earlier[SERVER] = kept_rows(record.rows.get(SERVER, ()), keys)
        ran = run_together(earlier, rehearse, keys, limit, save) if limit > 0 else {}
        for name in group:
            if name in ran:
                record.outcomes[name], record.rows[name] = _row(name, ran[name]), ran[name].rows
            record.outcomes.setdefault(name, {"part": name, "outcome": NOT_RUN})
        if tune and "sweep" in ran:
            _store_winners(ran["sweep"].rows)
        record.write(output)

    record.print(names)
    typer.echo(f"Wrote {output}." + " A rehearsal's times mean nothing." * rehearse)
    if unfinished := [name for name in names if record.outcome_of(name) in (PARTIAL, NOT_RUN)]:
        typer.echo(f"There was not time for all of {', '.join(unfinished)}. --resume goes on.")
    raise typer.Exit(any(record.outcome_of(name) == FAILED for name in names))


def _check_known(option: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise AccelError(f"unknown {option} {unknown[0]!r}; choose from {', '.join(known)}")


def _machine(rehearse: bool) -> Row:
    if rehearse:
        return {"kernels": "triton, interpreted", "triton": metadata.version("triton")}
    has_gpu = torch.cuda.is_available()
    if reason := backends.missing_reason(torch.device("cuda")) if has_gpu else "there is none":
        raise AccelError(f"cannot use a GPU: {reason}. --rehearse runs on the CPU")
    return devices.describe(torch.device("cuda"))


def _row(name: str, outcome: Outcome) -> Row:
    is_killed = outcome.code is None
    # A sweep does what its time allows. Any other part that has to be killed may have hung.
    is_cut = outcome.code == STOPPED_EARLY or (is_killed and name == "sweep")
    word = PASSED if outcome.code == 0 else PARTIAL if is_cut else FAILED
    word = word if all(row.get("ok", True) for row in outcome.rows) else FAILED
    typer.echo(f"{name}: {word}" + (f"\n{outcome.log}" if word == FAILED else ""), err=True)
    last_line = outcome.log.strip().rpartition("\n")[2][:200]
    note = "out of time" if is_killed or is_cut else last_line if outcome.code else None
    return {"part": name, "outcome": word, "seconds": outcome.seconds, "note": note}


def _store_winners(rows: Sequence[Row]) -> None:
    names = [field.name for field in fields(tuning.Config)]
    winners = {
        row["entry"]: tuning.Config(*(row[name] for name in names))
        for row in rows
        if row.get("is_best")
    }
    if winners:
        tuning.store(tuning.chip_of(torch.device("cuda")), winners)


if __name__ == "__main__":
    terminal.run(app, "gpu-check")
