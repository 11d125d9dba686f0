"""The `accel-bench kernels` command."""

from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, flags
from accel.config.kv import KVOptions
from bench.core.reporting import Batch, Output, Rounds, report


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
        bool, typer.Option("--packed", help="Also time a packed head and RRQ, at up to 16 rows.")
    ] = False,
    rounds: Rounds = 15,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Attention and linear kernels against PyTorch, and against one read of their data."""
    from bench.kernels import operators
    from bench.kernels.packed_linears import packed_linears

    formats = options["kv"] or ["exact", "int8", "k8v4", "int4", "int2"]
    sections = []
    with terminal.progress_bars() as progress:
        if lengths := [n for n in context or [32768] if n]:
            sections.append(operators.attention(formats, lengths, batch, queries, rounds, progress))
        if counts := [n for n in rows or [1, 4, 8, 16, 512] if n]:
            sections.append(operators.linears(counts, rounds, progress))
        if packed:
            sections.append(packed_linears([n for n in counts if n <= 16], rounds, progress))
    report(call, sections, as_json, output)
