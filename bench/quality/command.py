"""The `accel-bench quality` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson
from accel.errors import AccelError
from bench.core import reporting
from bench.core.reporting import Device, Output, PlainRounding, Sources, plot_option


@reporting.data_flags
@reporting.method_flags
def quality(
    call: typer.Context,
    sources: Sources,
    plain_rounding: PlainRounding = False,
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
    plot: Annotated[Path | None, plot_option("Draw quality against bytes.")] = None,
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
    llama_cpp: reporting.LlamaCpp = False,
    llama_type: reporting.LlamaTypes = None,
    imatrix_data: reporting.ImatrixData = None,
    cache_dir: reporting.CacheDir = None,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """KL, perplexity, needles, accuracy and sampler mismatch, all through the packed cache."""
    from bench.core import devices, disk_cache
    from bench.core.candidates import candidates
    from bench.core.plots import plot_quality
    from bench.engines.llama_cpp.peers import Peers, Request
    from bench.engines.scoring import Scorer, cases_of
    from bench.quality.accuracy import accuracy, read_questions
    from bench.quality.divergence import divergence
    from bench.quality.needles import recall
    from bench.quality.rollouts import mismatch

    if plot and not passages:
        raise AccelError("--plot needs --passages above 0")
    if (request := Request(llama_cpp, llama_type, imatrix_data)) and not passages:
        raise AccelError("--llama-cpp needs --passages above 0")
    asked = read_questions(questions, options["data_field"])[:answers] if questions else []
    texts = reporting.take_texts(options)
    sections = []
    with devices.using(device) as on, terminal.progress_bars() as progress:
        request.check(on)
        chosen = candidates(sources, options, ("int8", "int4"), plain_rounding, on)
        if passages:
            cases = cases_of(chosen[0], texts, passages, history, scored, position or [0])
            with disk_cache.opened(cache_dir, chosen[0].checkpoint) as cache:
                peers = Peers(request, chosen, texts.items(), cache, progress) if request else None
                files = peers.files if peers else []
                sections.append(
                    divergence(chosen, files, Scorer(chosen[0], cases, cache, progress))
                )
            sections += [peers.section()] if peers else []
        if needles:
            name, text = next(iter(texts.items()))
            tokens = min(needle_context, chosen[0].checkpoint.model_spec.context - 64)
            sections.append(recall(chosen, name, text, tokens, needles, progress, varied_needles))
        if asked:
            sections.append(accuracy(chosen, asked, answer_tokens, progress))
        if rollouts:
            sections.append(mismatch(chosen, rollouts, rollout_tokens, progress))
    reporting.report(call, sections, as_json, output, on)
    if plot:
        rows = {section.name: section.rows for section in sections}
        ours = [row for row in rows["divergence"] if "kv_format" in row]
        plot_quality(ours, rows.get("needles", ()), plot)
