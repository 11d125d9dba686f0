"""The `accel` command."""

import json
import os
from typing import Annotated, Any

import typer

import accel
from accel.cli import terminal
from accel.cli.flags import AsJson, Model, Overwrite, Source, flags
from accel.cli.generate import generate
from accel.cli.train_drafter import train_drafter
from accel.compression.stage import Table
from accel.compression.stages import CompressOptions
from accel.config.export import ExportOptions
from accel.config.model import DeviceOptions, HubOptions
from accel.config.schema import options_of, validate
from accel.config.serve import ServeOptions, serve_options
from accel.utils.onednn import limit_kernel_caches

app = terminal.new_app("Make a language model decode faster in less memory.")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"accel {accel.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
@flags(CompressOptions)
def compress(
    model: Model,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="The bundle to write.")
    ],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Pack the KV cache, the head or the weights, or train a scorer, and write a bundle.

    If nothing else is asked for, --kv is int4. Without --data, the model writes its own text.
    """
    if options.get("documents"):
        limit_kernel_caches()
    with terminal.progress_bars() as progress:
        folder = accel.compress(model, output, overwrite=overwrite, progress=progress, **options)
    # Under torchrun, every process gets here.
    if not options.get("distill_minutes") or os.environ.get("RANK", "0") == "0":
        inspect(str(folder))


@app.command()
@flags(ExportOptions)
def export(
    source: Annotated[
        str, typer.Argument(metavar="DIR", help="A packed checkpoint's folder or hub id.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="The checkpoint to write.")
    ],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write packed weights as compressed-tensors, for stock transformers, SGLang and vLLM."""
    from accel.compression.export.pipeline import report

    with terminal.progress_bars() as progress:
        folder = accel.export(source, output, overwrite=overwrite, progress=progress, **options)
    terminal.print_rows(report(folder))


app.command()(train_drafter)
app.command()(generate)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@flags(DeviceOptions)
@flags(ServeOptions)
def serve(
    call: typer.Context,
    source: Source,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 30000,
    **options: Any,
) -> None:
    """Start SGLang's OpenAI-compatible server on accel. Any other flag goes to SGLang."""
    from accel.sglang import launch

    if source.startswith("-"):
        raise accel.AccelError(f"give the model before SGLang's own flags, such as {source}")
    shared = {"host": host, "port": port} | {k: options.pop(k) for k in options_of(DeviceOptions)}
    stock = [f"--{name}={value}" for name, value in shared.items() if value is not None]
    launch.serve(source, serve_options(options), [*stock, *call.args])


@app.command()
def inspect(
    bundle: Annotated[str, typer.Argument(metavar="DIR", help="A bundle.")], as_json: AsJson = False
) -> None:
    """Show what a bundle holds and what it saves."""
    from accel.compression.parts import describe, open_bundle, report

    described = describe(open_bundle(bundle))
    if as_json:
        typer.echo(json.dumps(described, indent=2))
        return
    lines = list(report(described))
    terminal.print_rows(line for line in lines if not isinstance(line, Table))
    for table in (line for line in lines if isinstance(line, Table)):
        typer.echo()
        terminal.print_rows(table.rows, *table.headings)


@app.command()
@flags(HubOptions)
def doctor(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A hub id, a checkpoint folder or a bundle."),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Try the kernels on this machine, or say what a model gets, without fetching its weights."""
    from accel.cli.doctor import FAILED, examine
    from accel.cli.model_report import examine_model

    findings = examine_model(model, **validate(HubOptions, options)) if model else examine()
    if as_json:
        typer.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        terminal.print_rows(findings)
    if any(finding.state == FAILED for finding in findings):
        raise typer.Exit(1)


def main() -> None:
    terminal.run(app, "accel")
