"""The options that `accel-bench`'s commands share, and the output of their results."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli.flags import flags
from accel.config.data import DataOptions
from accel.config.model import MethodOptions
from accel.errors import AccelError
from accel.io import staging

PLOT_FORMATS = (".svg", ".png", ".pdf")


def check_output(path: Path | None) -> Path | None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise AccelError(f"cannot write the file {path}")
    return path


def check_replaceable(path: Path | None, mark: bytes, what: str) -> Path | None:
    """Refuses to overwrite a file unless `mark` near its start shows that accel-bench wrote it."""
    if check_output(path) and path and path.is_file():
        with path.open("rb") as file:
            if (start := file.read(4096)) and mark not in start:
                raise AccelError(f"{path} exists and is not {what} of accel-bench, so it is kept")
    return path


def check_result(path: Path | None) -> Path | None:
    return check_replaceable(path, b'"benchmark": ', "a result")


def check_plot(path: Path | None) -> Path | None:
    if check_output(path) and path and path.suffix.lower() not in PLOT_FORMATS:
        raise AccelError(f"--plot takes a file that ends in {', '.join(PLOT_FORMATS)}")
    return path


def plot_option(text: str) -> Any:
    return typer.Option(metavar="FILE", callback=check_plot, help=text)


Sources = Annotated[
    list[str], typer.Argument(metavar="MODEL_OR_DIR...", help="A model, or bundles of one model.")
]
# A benchmark compares all the values that these options are given.
WEIGHT_AXES = ("weight_bits", "activation_bits", "shortlist")
REPEATABLE = ("kv", "evict", "keep", "kv_budget", "scan", "exit_threshold", *WEIGHT_AXES)
method_flags = flags(
    MethodOptions,
    without=("draft", "draft_memory", "unverified_blocks", "scan_dir", "documents"),
    repeatable=REPEATABLE,
)
data_flags = flags(DataOptions, repeatable=("data",))
PlainRounding = Annotated[
    bool, typer.Option("--plain-rounding", help="Compare packed weights with plain rounding.")
]
Batch = Annotated[int, typer.Option(min=1, help="Sequences decoded together.")]
LlamaCpp = Annotated[
    bool, typer.Option("--llama-cpp", help="Measure llama.cpp too, at 4 and at the nearest bits.")
]
LlamaTypes = Annotated[
    list[str] | None,
    typer.Option(metavar="TYPE", help="Only this type of llama.cpp's, as in IQ4_NL. Repeatable."),
]
ImatrixData = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Text for llama.cpp's importance matrix (default: the model's own), or none.",
    ),
]
CacheDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Keep llama.cpp's files and the float32 predictions here."),
]
Rounds = Annotated[int, typer.Option(min=1, help="How many times each contender is timed.")]
Device = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or a GPU such as cuda:1. The default is cuda, if there is one."),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", callback=check_result, help="Also save the JSON here."),
]


def take_texts(options: dict[str, Any]) -> dict[str, str]:
    """Pops `data_flags` from a command's options, and reads the files that they name."""
    from bench.core import passages

    return passages.texts(options.pop("data") or (), options.pop("data_field"))


def report(
    call: typer.Context, sections: list[Any], as_json: bool, output: Path | None, device: Any = None
) -> None:
    from bench.core import devices, results

    gpu = devices.describe(device or devices.CPU)
    settings = {key: call.params[key] for key in call.params if key not in ("as_json", "output")}
    result = results.as_document(call.info_name or "", settings, sections, gpu)
    document = json.dumps(result, indent=2, default=str)
    if as_json:
        typer.echo(document)
    else:
        results.print_sections(sections, gpu)
    if output:
        # The answers may quote the user's text.
        is_private = any(settings.get(name) for name in ("data", "prompts"))
        staging.write_file(output, f"{document}\n".encode(), is_private)
