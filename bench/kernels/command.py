"""The `accel-bench kernels` command."""

from contextlib import nullcontext
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, flags
from accel.config.kv import KVOptions
from bench.core.reporting import Batch, Device, Output, Rounds, report


@flags(KVOptions, only=["kv"], repeatable=["kv"])
def kernels(
    call: typer.Context,
    context: Annotated[
        list[int] | None,
        typer.Option(min=0, help="Cached tokens (default 32768); 0 skips attention. Repeatable."),
    ] = None,
    batch: Batch = 1,
    queries: Annotated[int, typer.Option(min=1, max=32, help="New tokens in each sequence.")] = 1,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            min=0,
            help="Rows of the linear layer (default 1, 4, 8, 16, 512); 0 skips it. Repeatable.",
        ),
    ] = None,
    packed: Annotated[
        bool,
        typer.Option("--packed", help="Also time a packed head and packed weights."),
    ] = False,
    rounds: Rounds = 15,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Attention and linear kernels against PyTorch, and against one read of their data."""
    from bench.core import devices
    from bench.kernels import on_gpu, operators
    from bench.kernels.packed_linears import packed_linears

    formats = options["kv"] or ["exact", "int8", "k8v4", "int4", "int2"]
    sections = []
    with devices.using(device) as on, terminal.progress_bars() as progress:
        if is_gpu := on.type == "cuda":
            on_gpu.check(on)
        tables = on_gpu if is_gpu else operators
        with on if is_gpu else nullcontext():
            if lengths := [n for n in context or [32768] if n]:
                sections.append(
                    tables.attention(formats, lengths, batch, queries, rounds, progress)
                )
            if counts := [n for n in rows or [1, 4, 8, 16, 512] if n]:
                sections.append(tables.linears(counts, rounds, progress))
            if packed and is_gpu:
                sections.append(on_gpu.packed(counts, rounds, progress))
            elif packed:
                sections.append(packed_linears(counts, rounds, progress))
    report(call, sections, as_json, output, on)
