"""The `accel-bench` command. Torch is imported inside the commands, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from accel.cli import terminal
from accel.cli.terminal import (
    AsJson,
    Draft,
    KVTransform,
    Recent,
    ScanBits,
    ScanFrom,
    ScanKeys,
    Sinks,
)
from accel.errors import AccelError
from accel.options import FATHOM, HELP, NONE, KVOptions, ScanOptions, check_draft
from bench.core.reporting import (
    Batch,
    Budgets,
    Formats,
    Keeps,
    LlamaCpp,
    Output,
    PlainRounding,
    Policies,
    Rounds,
    Scans,
    Shortlists,
    Sources,
    Texts,
    Widths,
    check_output,
    report,
)
from bench.document.command import document
from bench.report import command as page
from bench.serving.command import learn, serve
from bench.tune.command import tune

app = terminal.new_app("Measure accel's speed and quality on this machine's CPU, or a server's.")


@app.command()
def speed(
    call: typer.Context,
    sources: Sources,
    kv: Formats = None,
    kv_transform: KVTransform = None,
    sinks: Sinks = None,
    recent: Recent = None,
    evict: Policies = None,
    keep: Keeps = None,
    kv_budget: Budgets = None,
    scan: Scans = None,
    scan_bits: ScanBits = None,
    scan_keys: ScanKeys = None,
    scan_from: ScanFrom = None,
    weight_bits: Widths = None,
    shortlist: Shortlists = None,
    plain_rounding: PlainRounding = False,
    context: Annotated[
        list[int] | None, typer.Option(min=1, help="Prompt tokens (default 512). Repeatable.")
    ] = None,
    batch: Batch = 1,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 16,
    rounds: Rounds = 7,
    data: Texts = None,
    llama_cpp: LlamaCpp = False,
    peak_memory: Annotated[
        bool, typer.Option("--peak-memory", help="Measure each engine's peak in its own process.")
    ] = False,
    draft: Draft = None,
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
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Decoding speed against plain transformers, by context length or, with drafts, by task."""
    from bench.core import passages, tasks
    from bench.core.candidates import Evictions, Readings, candidates
    from bench.speed import decoding as measure
    from bench.speed.speculation import Settings, speculation

    check_draft(draft)
    by_task = bool(draft or prompts or task or always_wrong or whole_drafts)
    by_context = bool(context or llama_cpp or data) or not by_task
    text, contexts = passages.joined(passages.texts(data or ())), context or [512]
    defaults = ("exact", "int4") if by_context else ("exact",)
    readings = Readings(weight_bits or (), shortlist or (), plain_rounding)
    evictions = Evictions(evict or (), keep or (), kv_budget or ())
    scans = _scans(scan, scan_bits, scan_keys, scan_from)
    shared = KVOptions(None, kv_transform, sinks, recent)
    chosen = candidates(sources, kv or (), shared, defaults, readings, evictions, scans)
    sections = []
    with terminal.progress_bars() as progress:
        if by_task:
            work = tasks.tasks(chosen[0].checkpoint.require_tokenizer(), prompts or (), task or ())
            extras = (transformers, always_wrong, whole_drafts)
            settings = Settings(draft, batch, answer_tokens, rounds, *extras)
            sections += speculation(chosen, work, settings, progress)
        if by_context:
            sizes = (batch, new_tokens, rounds)
            sections.append(measure.decoding(chosen, text, contexts, *sizes, llama_cpp, progress))
        if peak_memory:
            sections.append(measure.peak_memory(chosen, text, max(contexts), batch, progress))
    report(call, sections, as_json, output)


@app.command()
def drafters(
    call: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a checkpoint folder.")],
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
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Block drafters side by side: acceptance at temperatures 0 and 1, cost and speed-up."""
    from accel.io import bundle
    from bench.core import tasks
    from bench.speed.drafters import Settings, comparison

    target, _ = bundle.locate(model)
    wanted = task or (() if prompts else ("maths", "prose"))
    work = tasks.tasks(target.require_tokenizer(), prompts or (), wanted)
    with terminal.progress_bars() as progress:
        settings = Settings(answers, rounds, answer_tokens)
        sections = comparison(target, drafts, work, settings, progress)
    report(call, sections, as_json, output)


@app.command()
def quality(
    call: typer.Context,
    sources: Sources,
    kv: Formats = None,
    kv_transform: KVTransform = None,
    sinks: Sinks = None,
    recent: Recent = None,
    evict: Policies = None,
    keep: Keeps = None,
    kv_budget: Budgets = None,
    scan: Scans = None,
    scan_bits: ScanBits = None,
    scan_keys: ScanKeys = None,
    scan_from: ScanFrom = None,
    weight_bits: Widths = None,
    shortlist: Shortlists = None,
    plain_rounding: PlainRounding = False,
    data: Texts = None,
    history: Annotated[int, typer.Option(min=1, help="Real tokens before the scored ones.")] = 512,
    scored: Annotated[int, typer.Option(min=1, help="Tokens scored in each passage.")] = 256,
    position: Annotated[
        list[int] | None,
        typer.Option(min=0, help="Where a passage starts (default 0). Repeatable."),
    ] = None,
    passages: Annotated[int, typer.Option(min=0, help="Passages from each text; 0 skips KL.")] = 2,
    needles: Annotated[
        int, typer.Option(min=0, help="Planted facts to ask for; 0 skips them.")
    ] = 8,
    needle_context: Annotated[int, typer.Option(min=64, help="Tokens around each needle.")] = 1500,
    varied_needles: Annotated[
        bool, typer.Option("--varied-needles", help="Plant four kinds of fact, not codes alone.")
    ] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=check_output, help="Draw quality against bytes."),
    ] = None,
    rollouts: Annotated[
        int, typer.Option(min=0, help="Sampled answers for the sampler-mismatch report.")
    ] = 0,
    rollout_tokens: Annotated[int, typer.Option(min=2, help="The length of each.")] = 512,
    questions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Questions with numbers for answers, as in GSM8K."),
    ] = None,
    answers: Annotated[int, typer.Option(min=1, help="How many of them to ask.")] = 64,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """KL, perplexity, needles, accuracy and sampler mismatch, all through the packed cache."""
    from bench.core.candidates import Evictions, Readings, candidates
    from bench.core.passages import texts as read_texts
    from bench.core.plots import check_plot, plot_quality
    from bench.quality.accuracy import accuracy, read_questions
    from bench.quality.divergence import divergence
    from bench.quality.needles import recall
    from bench.quality.rollouts import mismatch

    if plot:
        check_plot(plot)
        if not passages:
            raise AccelError("--plot needs --passages above 0")
    texts, asked = read_texts(data or ()), read_questions(questions)[:answers] if questions else []
    readings = Readings(weight_bits or (), shortlist or (), plain_rounding)
    evictions = Evictions(evict or (), keep or (), kv_budget or ())
    scans = _scans(scan, scan_bits, scan_keys, scan_from)
    shared = KVOptions(None, kv_transform, sinks, recent)
    chosen = candidates(sources, kv or (), shared, ("int8", "int4"), readings, evictions, scans)
    sections = []
    with terminal.progress_bars() as progress:
        if needles:
            needle_context = min(needle_context, chosen[0].checkpoint.model_spec.context - 64)
        if passages:
            sections.append(
                divergence(chosen, texts, history, scored, position or [0], passages, progress)
            )
        if needles:
            haystack = (*next(iter(texts.items())), needle_context)
            sections.append(recall(chosen, *haystack, needles, progress, varied_needles))
        if asked:
            sections.append(accuracy(chosen, asked, answer_tokens, progress))
        if rollouts:
            sections.append(mismatch(chosen, rollouts, rollout_tokens, progress))
    report(call, sections, as_json, output)
    if plot:
        plot_quality(sections[0].rows, sections[1].rows if needles else (), plot)


@app.command()
def kernels(
    call: typer.Context,
    kv: Formats = None,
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
) -> None:
    """Attention and linear kernels against PyTorch, and against one read of their data."""
    from bench.kernels import operators as measure
    from bench.kernels.packed_linears import packed_linears

    formats = kv or ["exact", "int8", "k8v4", "int4", "int2"]
    sections = []
    with terminal.progress_bars() as progress:
        if lengths := [n for n in context or [32768] if n]:
            sections.append(measure.attention(formats, lengths, batch, queries, rounds, progress))
        if counts := [n for n in rows or [1, 4, 8, 16, 512] if n]:
            sections.append(measure.linears(counts, rounds, progress))
        if packed:
            sections.append(packed_linears([n for n in counts if n <= 16], rounds, progress))
    report(call, sections, as_json, output)


@app.command()
def scan(
    call: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Without one, synthetic keys are timed.")
    ] = None,
    context: Annotated[
        list[int] | None,
        typer.Option(min=512, help="Tokens (default 1048576; a model's 8000). Repeatable."),
    ] = None,
    scan_bits: Annotated[
        list[int] | None,
        typer.Option(help="Bits read (default 56; a model's 17 to 136). Repeatable."),
    ] = None,
    scan_keys: Annotated[int, typer.Option(help=HELP["scan_keys"])] = 512,
    needles: Annotated[int, typer.Option(min=0, help="Planted facts to ask a model for.")] = 0,
    data: Texts = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=check_output, help="Draw error against bits."),
    ] = None,
    rounds: Rounds = 15,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """The key scan beside other scans: its error on a model's keys, or its speed."""
    from bench.core import passages
    from bench.core.plots import check_plot, plot_scan_errors
    from bench.scan import errors, speed

    if not model and (needles or data or plot):
        raise AccelError("--needles, --data and --plot need a model")
    if plot:
        check_plot(plot)
    widths = scan_bits or ([17, 34, 51, 68, 102, 136] if model else [56])
    scans = [ScanOptions(FATHOM, bits, scan_keys, scan_keys) for bits in widths]
    if context and min(context) <= scan_keys + 1:
        raise AccelError("--context must be above --scan-keys")
    with terminal.progress_bars() as progress:
        if model:
            texts = passages.texts(data or ())
            sections = errors.on_model(
                model, scans, texts, max(context or [8000]), needles, progress
            )
        else:
            sections = speed.scan_speed(context or [1 << 20], widths, scan_keys, rounds, progress)
    report(call, sections, as_json, output)
    if plot:
        plot_scan_errors(sections[0].rows, plot)


app.command()(document)
app.command()(serve)
app.command()(learn)
app.command()(tune)
app.command()(page.report)


def _scans(names: list[str] | None, *sizes: int | None) -> list[ScanOptions]:
    bits, keys, start = sizes
    wanted: list[str | None] = [*names] if names else [None]
    return [ScanOptions(n) if n == NONE else ScanOptions(n, bits, keys, start) for n in wanted]


def main() -> None:
    terminal.run(app, "accel-bench")
