"""The options that `accel-bench`'s commands share, and how they end."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.errors import AccelError
from accel.io import staging
from accel.options import HELP


def check_output(path: Path | None) -> Path | None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise AccelError(f"cannot write the file {path}")
    return path


def check_replaceable(path: Path | None, mark: bytes, what: str) -> Path | None:
    """A file that is there already must be an earlier one of ours, with `mark` near its start."""
    if check_output(path) and path and path.is_file():
        with path.open("rb") as file:
            if (start := file.read(4096)) and mark not in start:
                raise AccelError(f"{path} exists and is not {what} of accel-bench, so it is kept")
    return path


def check_result(path: Path | None) -> Path | None:
    return check_replaceable(path, b'"benchmark": ', "a result")


Sources = Annotated[
    list[str], typer.Argument(metavar="MODEL_OR_DIR...", help="A model, or bundles of one model.")
]
Formats = Annotated[list[str] | None, typer.Option("--kv", help=f"{HELP['kv']} Repeatable.")]
Policies = Annotated[list[str] | None, typer.Option("--evict", help=f"{HELP['evict']} Repeatable.")]
Keeps = Annotated[list[float] | None, typer.Option("--keep", help=f"{HELP['keep']} Repeatable.")]
Budgets = Annotated[
    list[int] | None, typer.Option("--kv-budget", help=f"{HELP['kv_budget']} Repeatable.")
]
Scans = Annotated[list[str] | None, typer.Option("--scan", help=f"{HELP['scan']} Repeatable.")]
Widths = Annotated[
    list[int] | None, typer.Option("--weight-bits", help=f"{HELP['weight_bits']} Repeatable.")
]
Shortlists = Annotated[
    list[int] | None, typer.Option("--shortlist", help=f"{HELP['shortlist']} Repeatable.")
]
PlainRounding = Annotated[
    bool, typer.Option("--plain-rounding", help="Set plain rounding beside each width of RRQ.")
]
Batch = Annotated[int, typer.Option(min=1, help="Sequences decoded together.")]
LlamaCpp = Annotated[bool, typer.Option("--llama-cpp", help="Time llama.cpp too.")]
Texts = Annotated[
    list[str] | None, typer.Option("--data", metavar="FILE", help=f"{HELP['data']} Repeatable.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", callback=check_result, help="Also save the JSON here."),
]


def report(call: typer.Context, sections: list[Any], as_json: bool, output: Path | None) -> None:
    from bench.core import results

    settings = {
        key: value for key, value in call.params.items() if key not in ("as_json", "output")
    }
    document = json.dumps(
        results.as_document(call.info_name or "", settings, sections), indent=2, default=str
    )
    if as_json:
        typer.echo(document)
    else:
        results.print_sections(sections)
    if output:
        # The answers may quote the user's text.
        is_private = any(settings.get(name) for name in ("data", "prompts"))
        staging.write_file(output, f"{document}\n".encode(), is_private)
