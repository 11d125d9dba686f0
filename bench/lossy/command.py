"""The `accel-bench lossy` command."""

from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, Model, flags
from accel.config.data import FieldOptions
from accel.config.model import MethodOptions
from accel.config.schema import validate
from accel.errors import AccelError
from bench.core.reporting import Device, Output, Rounds, report

AXES = ("exit_threshold", "unverified_blocks")


@flags(FieldOptions)
@flags(MethodOptions, only=("draft", *AXES), repeatable=AXES)
def lossy(
    call: typer.Context,
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Prompts; their tasks take turns. Repeatable."),
    ] = None,
    questions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="In place of prompts: questions as in GSM8K, to grade."),
    ] = None,
    answers: Annotated[int, typer.Option(min=1, help="Prompts to measure the loss on.")] = 32,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    rounds: Rounds = 7,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """A bundle's early exits, or unverified blocks, against the whole model: speed and loss."""
    from accel.resolve import locate
    from bench.core import devices, tasks
    from bench.lossy.comparison import Work, comparison
    from bench.lossy.settings import settings_for
    from bench.quality.accuracy import read_questions

    thresholds, bounds = (options[name] or [] for name in AXES)
    for given in ({name: value} for name in AXES for value in options[name] or ()):
        validate(MethodOptions, given | {"draft": options["draft"]})
    if prompts and questions:
        raise AccelError("give --prompts or --questions, not both")
    if bool(options["draft"]) != bool(bounds):
        raise AccelError("--draft and --unverified-blocks go together")
    field = options["data_field"]
    asked = read_questions(questions, field) if questions else []
    with devices.using(device) as on, terminal.progress_bars() as progress:
        target, bundle = locate(model)
        tokenizer = target.require_tokenizer()
        ids = [
            tasks.prompt_of(tokenizer, question.prompt) for question in asked
        ] or tasks.round_robin(
            tasks.tasks(tokenizer, prompts or (), () if prompts else ("maths", "prose"), field)
        )
        work = Work(
            ids[: max(answers, rounds)], [x.answer for x in asked], answers, rounds, answer_tokens
        )
        settings = settings_for(target, bundle, thresholds, options["draft"], bounds, on)
        sections = [comparison(target, settings, work, progress)]
    report(call, sections, as_json, output, on)
