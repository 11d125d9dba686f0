"""The `accel-bench scan` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson
from accel.config.scan import ScanOptions
from accel.config.schema import validate
from accel.errors import AccelError
from bench.core.reporting import Output, Rounds, data_flags, plot_option, report, take_texts


@data_flags
def scan(
    call: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Without one, synthetic keys are timed.")
    ] = None,
    context: Annotated[
        list[int] | None,
        typer.Option(min=512, help="Tokens (default 1048576; a model's 8000). Repeatable."),
    ] = None,
    scan_bits: Annotated[
        list[int] | None,
        typer.Option(help="Bits read (default 56; a model's 17 to 136). Repeatable."),
    ] = None,
    scan_keys: Annotated[int, typer.Option(help="The keys that each query head attends to.")] = 512,
    needles: Annotated[int, typer.Option(min=0, help="Planted facts to ask a model for.")] = 0,
    plot: Annotated[Path | None, plot_option("Draw error against bits.")] = None,
    rounds: Rounds = 15,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """The key scan beside other scans: its error on a model's keys, or its speed."""
    from bench.core.plots import plot_scan_errors
    from bench.scan import errors, speed

    if not model and (needles or options["data"] or plot):
        raise AccelError("--needles, --data and --plot need a model")
    widths = scan_bits or ([17, 34, 51, 68, 102, 136] if model else [56])
    scans = {"scan": "fathom", "scan_bits": widths, "scan_keys": scan_keys, "scan_from": scan_keys}
    for bits in widths:
        validate(ScanOptions, scans | {"scan_bits": bits})
    if context and min(context) <= scan_keys + 1:
        raise AccelError("--context must be above --scan-keys")
    with terminal.progress_bars() as progress:
        if model:
            texts, tokens = take_texts(options), max(context or [8000])
            sections = errors.on_model(model, scans, texts, tokens, needles, progress)
        else:
            sections = speed.scan_speed(context or [1 << 20], widths, scan_keys, rounds, progress)
    report(call, sections, as_json, output)
    if plot:
        plot_scan_errors(sections[0].rows, plot)
