"""The `accel-bench tune` command."""

import math
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, Model, Overwrite
from accel.errors import AccelError
from bench.core.reporting import Device, check_result, data_flags, report

_UNITS = ("", "k", "m", "g", "t")


@data_flags
def tune(
    call: typer.Context,
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The bundle to write.")
    ],
    context: Annotated[int, typer.Option(min=1, help="Tokens of a prompt and its answer.")],
    max_kl: Annotated[
        float, typer.Option(help="The most KL to the plain model, in nats; 0 allows only drafts.")
    ] = 0.02,
    memory: Annotated[
        str | None,
        typer.Option(metavar="BYTES", help="For the weights and one sequence's cache, as in 4GB."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="With less time, it measures less.")] = 15,
    evict: Annotated[
        str | None,
        typer.Option(
            help="Also try this policy, or a scorer's folder. By default kvzap is trained only if "
            "nothing else fits the memory; none forbids that."
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Then try every other mix too, beyond --minutes.")
    ] = False,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    results: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=check_result, help="Also save the JSON here."),
    ] = None,
    **options: Any,
) -> None:
    """Find the fastest mix of features inside your limits, and write it as a bundle."""
    if not 0 <= max_kl < math.inf:
        raise AccelError(f"--max-kl must be a number from 0 on, not {max_kl}")
    if not 0 < minutes < math.inf:
        raise AccelError(f"--minutes must be a number above 0, not {minutes}")
    limit = math.inf if memory is None else bytes_in(memory)
    from bench.core import devices
    from bench.tune import run

    data, field = options["data"] or (), options["data_field"]
    with devices.using(device) as on, terminal.progress_bars() as progress:
        request = run.Request(
            model, output, context, data, field, max_kl, limit, minutes, evict, overwrite, on, sweep
        )
        sections = run.tune(request, progress, terminal.note)
    report(call, sections, as_json, results, on)
    if sections[-1].rows[0]["bundle"]:
        terminal.note(f"\nWrote {output}. Serve it with: accel serve {shlex.quote(str(output))}")
    else:
        terminal.note(
            "\nNothing helps here: inside these limits no mix is faster than the plain model, so "
            f"no bundle is written. Serve that with: accel serve {shlex.quote(model)}"
        )


def bytes_in(text: str) -> int:
    """Parses a size. GB is decimal and GiB is binary."""
    match = re.fullmatch(r"([\d_]*\.?\d+(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match or not float(match[1].replace("_", "")):
        raise AccelError(f"--memory takes a size such as 4GB, 512MiB or 2000000000, not {text!r}")
    unit = (1024 if match[3] else 1000) ** _UNITS.index(match[2] or "")
    return int(float(match[1].replace("_", "")) * unit)
