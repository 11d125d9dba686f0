"""The options that `accel-bench`'s commands share, and how they end."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.errors import AccelError
from accel.options import HELP


def check_output(path: Path | None) -> Path | None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise AccelError(f"cannot write the file {path}")
    return path


Texts = Annotated[
    list[str] | None, typer.Option("--data", metavar="FILE", help=f"{HELP['data']} Repeatable.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", callback=check_output, help="Also save the JSON here."),
]


def report(call: typer.Context, sections: list[Any], as_json: bool, output: Path | None) -> None:
    from bench import results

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
        output.write_text(document + "\n", encoding="utf-8")
