"""The `accel-bench report` command."""

from pathlib import Path
from typing import Annotated

import typer

from accel.cli import terminal
from accel.errors import AccelError
from accel.io import staging
from bench.core.reporting import check_output, check_replaceable


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="JSON that the benchmarks have saved.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", callback=check_output, help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Saved results as one HTML page, with charts, that needs no other file."""
    from bench.report.rendering import render
    from bench.report.saved import read_run

    # It also keeps `-o *.json` from replacing a result.
    if output.suffix.lower() not in (".html", ".htm"):
        raise AccelError(f"the page's name must end in .html, and {output} does not")
    page = render([read_run(path.expanduser()) for path in files])
    check_replaceable(output, b"<title>accel benchmark report</title>", "a page")
    is_private = any(staging.is_private_file(path.expanduser()) for path in files)
    # JSON strings may contain lone surrogates.
    staging.write_file(output, page.encode(errors="replace"), is_private)
    terminal.note(f"Wrote {output}.")
