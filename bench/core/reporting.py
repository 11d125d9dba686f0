"""The options that `accel-bench`'s commands share, and how they end."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli.flags import flags
from accel.config.data import DataOptions
from accel.config.model import MethodOptions
from accel.errors import AccelError
from accel.io import staging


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
# The options of which a benchmark compares several values.
REPEATABLE = ("kv", "evict", "keep", "kv_budget", "scan", "weight_bits", "shortlist")
method_flags = flags(MethodOptions, without=("draft", "scan_dir"), repeatable=REPEATABLE)
data_flags = flags(DataOptions, repeatable=("data",))
PlainRounding = Annotated[
    bool, typer.Option("--plain-rounding", help="Set plain rounding beside each width of RRQ.")
]
Batch = Annotated[int, typer.Option(min=1, help="Sequences decoded together.")]
LlamaCpp = Annotated[bool, typer.Option("--llama-cpp", help="Time llama.cpp too.")]
Rounds = Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", callback=check_result, help="Also save the JSON here."),
]


def take_texts(options: dict[str, Any]) -> dict[str, str]:
    """Takes `data_flags` out of a command's options, and reads what they name."""
    from bench.core import passages

    return passages.texts(options.pop("data") or (), options.pop("data_field"))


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
