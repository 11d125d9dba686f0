"""The `accel train-drafter` command."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from accel.cli import terminal
from accel.cli.terminal import Device, DType
from accel.config.recipe import CONTEXTS, DEFAULT_MINUTES, LOSSES, METHODS, PROPOSAL_MIXES, Recipe
from accel.options import HELP
from accel.utils.onednn import limit_kernel_caches

_BUDGET, _NETWORK, _TRAINING = "Budget", "Network", "Training"
_METHOD = "Methods"


def train_drafter(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a checkpoint folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The drafter to write.")
    ],
    method: Annotated[str, typer.Option(help=", ".join(METHODS))] = Recipe.method,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"Prompts. {HELP['data']}")
    ] = None,
    built_in: Annotated[
        float, typer.Option(help="With --data, the share of built-in prompts to mix in.")
    ] = Recipe.built_in,
    minutes: Annotated[
        float | None,
        typer.Option(
            help=f"For writing and training (default {DEFAULT_MINUTES:g}).", rich_help_panel=_BUDGET
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            help="In place of minutes. A seed then gives one result.", rich_help_panel=_BUDGET
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            help="Tokens of answers to write (default: by the budget).", rich_help_panel=_BUDGET
        ),
    ] = None,
    answer_tokens: Annotated[
        int, typer.Option(help="The longest answer.", rich_help_panel=_BUDGET)
    ] = Recipe.answer_tokens,
    store_gb: Annotated[
        float, typer.Option(help="The most that answers take on disk.", rich_help_panel=_BUDGET)
    ] = Recipe.store_gb,
    layers: Annotated[
        int | None, typer.Option(help="Default: 2 on a CPU, 3 on a GPU.", rich_help_panel=_NETWORK)
    ] = None,
    drafts: Annotated[
        int | None,
        typer.Option(help="Tokens in a draft (5 on a CPU, 7 on a GPU).", rich_help_panel=_NETWORK),
    ] = None,
    window: Annotated[
        int, typer.Option(help="Tokens that it looks back; 0 is all.", rich_help_panel=_NETWORK)
    ] = Recipe.window,
    markov: Annotated[
        bool,
        typer.Option(
            help="For dflash. Without it, stock SGLang runs it.", rich_help_panel=_NETWORK
        ),
    ] = Recipe.markov,
    vocabulary: Annotated[
        int | None,
        typer.Option(
            help="Tokens that it drafts (4096 on a CPU, 32768 on a GPU); 0 is all.",
            rich_help_panel=_NETWORK,
        ),
    ] = None,
    loss: Annotated[
        str, typer.Option(help=", ".join(LOSSES), rich_help_panel=_TRAINING)
    ] = Recipe.loss,
    learning_rate: Annotated[
        float | None, typer.Option(help="Its peak.", rich_help_panel=_TRAINING)
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(help="Sequences in a step of each process.", rich_help_panel=_TRAINING),
    ] = None,
    seed: Annotated[int, typer.Option(rich_help_panel=_TRAINING)] = Recipe.seed,
    work: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the answers here, for other runs to use too."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", "--force", help="Replace an existing drafter.")
    ] = False,
    device: Device = None,
    dtype: DType = None,
    training_minutes: Annotated[
        float | None,
        typer.Option(help="In place of minutes, for the training alone.", rich_help_panel=_BUDGET),
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A drafter to start from.", rich_help_panel=_TRAINING),
    ] = None,
    answer_seed: Annotated[
        int | None,
        typer.Option(help="For the answers (default: the seed).", rich_help_panel=_TRAINING),
    ] = None,
    draft_context: Annotated[
        str, typer.Option(help=", ".join(CONTEXTS), rich_help_panel=_METHOD)
    ] = Recipe.draft_context,
    passes: Annotated[
        int | None,
        typer.Option(help="For xpress (4), dedit (3) and flashmap (1).", rich_help_panel=_METHOD),
    ] = None,
    proposal_mix: Annotated[
        str,
        typer.Option(
            help=f"The slots that dedit's training puts right: {', '.join(PROPOSAL_MIXES)}.",
            rich_help_panel=_METHOD,
        ),
    ] = Recipe.proposal_mix,
    causal_editor: Annotated[
        bool,
        typer.Option("--causal-editor", help="Hide later slots in dedit.", rich_help_panel=_METHOD),
    ] = False,
) -> None:
    """Train a drafter on the model's own answers. Run the same command again to resume."""
    given = dict(locals())
    recipe = Recipe(**{name: given[name] for name in Recipe.__dataclass_fields__})
    limit_kernel_caches()
    from accel.train.offline import run

    with terminal.progress_bars() as progress:
        places = (data, work, overwrite, device, dtype)
        comparison = run.train_drafter(model, output, recipe, *places, progress, terminal.note)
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
    terminal.print_rows(
        rows, "Held-out prompts", "Tokens/s", "Tokens per pass", "Speed-up", "Output"
    )
    typer.echo(f"\nWrote {output}. Use it with --draft {output}")


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
