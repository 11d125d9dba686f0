"""The commands `accel-bench speed` and `drafters`."""

from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, Model, flags
from accel.config.data import FieldOptions
from accel.config.draft import DraftOptions
from accel.config.schema import validate
from bench.core import reporting
from bench.core.reporting import (
    Batch,
    Device,
    LlamaCpp,
    Output,
    PlainRounding,
    Rounds,
    Sources,
    report,
)


@reporting.data_flags
@flags(DraftOptions)
@reporting.method_flags
def speed(
    call: typer.Context,
    sources: Sources,
    plain_rounding: PlainRounding = False,
    context: Annotated[
        list[int] | None, typer.Option(min=1, help="Prompt tokens (default 512). Repeatable.")
    ] = None,
    batch: Batch = 1,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 16,
    rounds: Rounds = 7,
    llama_cpp: LlamaCpp = False,
    peak_memory: Annotated[
        bool, typer.Option("--peak-memory", help="Measure each engine's peak memory.")
    ] = False,
    prompts: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Prompts to time speculation on. Repeatable."),
    ] = None,
    task: Annotated[
        list[str] | None, typer.Option(help="Time speculation on this task alone. Repeatable.")
    ] = None,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer in a task.")] = 128,
    always_wrong: Annotated[
        bool, typer.Option("--always-wrong", help="Also time a drafter that is never right.")
    ] = False,
    whole_drafts: Annotated[
        bool,
        typer.Option("--whole-drafts", help="Verify every draft whole, to measure acceptance."),
    ] = False,
    transformers: Annotated[bool, typer.Option(help="Time transformers on the tasks too.")] = True,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Decoding speed against plain transformers, by context length or, with drafts, by task."""
    from bench.core import devices, passages, tasks
    from bench.core.candidates import candidates
    from bench.engines.llama_cpp import check_device
    from bench.speed import decoding, gpu_decoding
    from bench.speed.speculation import Settings, speculation

    validate(DraftOptions, {"draft": (draft := options.pop("draft"))})
    field = options["data_field"]
    by_task = bool(draft or prompts or task or always_wrong or whole_drafts)
    by_context = bool(context or llama_cpp or options["data"]) or not by_task
    text, contexts = passages.joined(reporting.take_texts(options)), context or [512]
    defaults = ("exact", "int4") if by_context else ("exact",)
    sections = []
    with devices.using(device) as on, terminal.progress_bars() as progress:
        if llama_cpp:
            check_device(on)
        chosen = candidates(sources, options, defaults, plain_rounding, on)
        if by_task:
            tokenizer = chosen[0].checkpoint.require_tokenizer()
            work = tasks.tasks(tokenizer, prompts or (), task or (), field)
            settings = Settings(
                draft, batch, answer_tokens, rounds, transformers, always_wrong, whole_drafts
            )
            sections += speculation(chosen, work, settings, progress)
        sizes, is_gpu = (contexts, batch, new_tokens, rounds), on.type == "cuda"
        if by_context and is_gpu:
            sections.append(gpu_decoding.decoding(chosen, text, *sizes, progress))
        elif by_context:
            sections.append(decoding.decoding(chosen, text, *sizes, llama_cpp, progress))
        if peak_memory:
            peaks = gpu_decoding.memory_peaks if is_gpu else decoding.memory_peaks
            sections.append(peaks(chosen, text, max(contexts), batch, progress))
    report(call, sections, as_json, output, on)


@flags(FieldOptions)
def drafters(
    call: typer.Context,
    model: Model,
    drafts: Annotated[
        list[str], typer.Argument(metavar="DRAFTER...", help="Folders, hub ids or auto.")
    ],
    prompts: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Prompts; their tasks take turns. Repeatable."),
    ] = None,
    task: Annotated[list[str] | None, typer.Option(help="This task alone. Repeatable.")] = None,
    answers: Annotated[int, typer.Option(min=1, help="Prompts to count acceptance on.")] = 32,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    rounds: Rounds = 7,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Block drafters side by side: acceptance at temperatures 0 and 1, cost and speed-up."""
    from accel.resolve import locate
    from bench.core import devices, tasks
    from bench.speed.drafters import Settings, comparison

    wanted = task or (() if prompts else ("maths", "prose"))
    with devices.using(device) as on, terminal.progress_bars() as progress:
        target, _ = locate(model)
        work = tasks.tasks(target.require_tokenizer(), prompts or (), wanted, options["data_field"])
        settings = Settings(answers, rounds, answer_tokens)
        sections = comparison(target, drafts, work, settings, on, progress)
    report(call, sections, as_json, output, on)
