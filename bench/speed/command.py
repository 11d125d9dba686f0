"""The commands `accel-bench speed` and `drafters`."""

from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, Model, flags
from accel.config.data import FieldOptions
from accel.config.draft import TIDE, DraftOptions
from accel.config.schema import NONE, validate
from accel.errors import AccelError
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
@flags(DraftOptions, only=("draft",))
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
    prompt_tokens: Annotated[
        int | None,
        typer.Option(min=0, help="Also time a prompt this long (default 512 with llama.cpp)."),
    ] = None,
    pass_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Also time a pass of so many tokens against one. Repeatable."),
    ] = None,
    passages: Annotated[
        int | None,
        typer.Option(min=0, help="Passages of each text for KL (default 2 with llama.cpp)."),
    ] = None,
    llama_cpp: LlamaCpp = False,
    llama_bench: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Also time this build's llama-bench. Repeatable."),
    ] = None,
    llama_type: reporting.LlamaTypes = None,
    imatrix_data: reporting.ImatrixData = None,
    cache_dir: reporting.CacheDir = None,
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
    most_drafts: Annotated[
        int | None, typer.Option(min=1, max=31, help="The most drafted tokens in a pass.")
    ] = None,
    until_loop: Annotated[
        bool, typer.Option("--until-loop", help="End each answer where it begins to loop.")
    ] = False,
    transformers: Annotated[bool, typer.Option(help="Time transformers too.")] = True,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Decoding speed against plain transformers, by context length or, with drafts, by task."""
    from bench.core import devices, tasks
    from bench.core.candidates import candidates
    from bench.core.passages import joined
    from bench.engines.llama_cpp.peers import Request
    from bench.speed import decoding, gpu_decoding, on_cpu
    from bench.speed.speculation import Settings, speculation

    validate(DraftOptions, {"draft": (draft := options.pop("draft"))})
    if draft == TIDE:
        # As in `accel.load`.
        options["early_exit"] = options["early_exit"] or NONE
    field = options["data_field"]
    by_task = bool(draft or prompts or task or always_wrong or whole_drafts)
    by_task = by_task or bool(most_drafts or until_loop)
    request = Request(llama_cpp, llama_type, imatrix_data, llama_bench)
    needs_cpu = bool(prompt_tokens or pass_tokens or passages)
    by_context = bool(context or llama_bench or needs_cpu or options["data"]) or not by_task
    texts, contexts = reporting.take_texts(options), context or [512]
    text = joined(texts)
    if request and batch > 1:
        raise AccelError("--llama-cpp is measured at batch 1 only")
    defaults = ("exact", "int4") if by_context else ("exact",)
    sections = []
    with devices.using(device) as on, terminal.progress_bars() as progress:
        request.check(on)
        if needs_cpu and on.type != "cpu":
            raise AccelError("--prompt-tokens, --pass-tokens and --passages need --device cpu")
        chosen = candidates(sources, options, defaults, plain_rounding, on)
        if by_task:
            tokenizer = chosen[0].checkpoint.require_tokenizer()
            work = tasks.tasks(tokenizer, prompts or (), task or (), field)
        sizes, is_gpu = (contexts, batch, new_tokens, rounds), on.type == "cuda"
        if by_context and is_gpu:
            sections.append(gpu_decoding.decoding(chosen, text, *sizes, progress))
        elif by_context:
            plan = on_cpu.Plan(*sizes, prompt_tokens, pass_tokens or (), passages, transformers)
            sections += on_cpu.measure(chosen, texts, plan, request, cache_dir, progress)
        if by_task:
            rivals = (transformers, always_wrong, whole_drafts, most_drafts, until_loop)
            settings = Settings(draft, batch, answer_tokens, rounds, *rivals)
            sections += speculation(chosen, work, settings, progress, request, cache_dir)
        if peak_memory:
            peaks = gpu_decoding.memory_peaks if is_gpu else decoding.memory_peaks
            sections.append(peaks(chosen, text, max(contexts), batch, progress))
    report(call, sections, as_json, output, on)


@flags(FieldOptions)
def drafters(
    call: typer.Context,
    model: Model,
    drafts: Annotated[
        list[str], typer.Argument(metavar="DRAFTER...", help="Folders, hub ids, auto, mtp or tide.")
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
    """Drafters side by side: acceptance at temperatures 0 and 1, cost and speed-up."""
    from accel.resolve import locate
    from bench.core import devices, tasks
    from bench.speed.drafters import Settings, comparison

    wanted = task or (() if prompts else ("maths", "prose"))
    with devices.using(device) as on, terminal.progress_bars() as progress:
        target, bundle = locate(model)
        work = tasks.tasks(target.require_tokenizer(), prompts or (), wanted, options["data_field"])
        settings = Settings(answers, rounds, answer_tokens)
        sections = comparison(target, bundle, drafts, work, settings, on, progress)
    report(call, sections, as_json, output, on)
