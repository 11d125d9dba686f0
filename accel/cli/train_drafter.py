"""The `accel train-drafter` command."""

import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import Model, Overwrite, flags
from accel.config.data import DataOptions
from accel.config.model import DeviceOptions
from accel.config.recipe import Recipe
from accel.config.schema import options_of, validate
from accel.utils.onednn import limit_kernel_caches
from drafters.self_drafting import ADAMTP


@flags(DeviceOptions)
@flags(Recipe)
@flags(DataOptions)
def train_drafter(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The drafter to write.")
    ],
    work: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the answers here, for other runs to use too."),
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Train a drafter on the model's own answers to built-in prompts, or to those in --data.

    Run the same command again to resume.
    """
    recipe = validate(Recipe, {name: options.pop(name) for name in options_of(Recipe)})
    limit_kernel_caches()
    from accel.train.offline import run

    with terminal.progress_bars() as progress:
        options |= {"work": work, "overwrite": overwrite, "progress": progress}
        comparison = run.train_drafter(model, output, recipe, note=terminal.note, **options)
    if comparison is None:
        return
    rows = [
        (
            name,
            f"{result.tokens_per_second:.1f}",
            f"{result.tokens_per_pass:.2f}",
            _spread(result.speed_ups),
            "identical" if result.is_identical else "differs: see accel-bench speed",
        )
        for name, result in comparison.items()
    ]
    headings = ("Held-out prompts", "Tokens/s", "Tokens per pass", "Speed-up", "Output")
    terminal.print_rows(rows, *headings)
    adapter = f"--adapter {output} " if recipe.method == ADAMTP and recipe.lora_rank else ""
    typer.echo(f"\nWrote {output}. Use it with {adapter}--draft {output}")


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
