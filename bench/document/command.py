"""The `accel-bench document` command."""

from typing import Annotated

import typer

from accel.cli import terminal
from accel.cli.terminal import AsJson, Draft
from accel.options import KVOptions, check_draft
from bench.core import passages
from bench.core.reporting import Formats, LlamaCpp, Output, Rounds, Sources, Texts, Widths, report
from bench.document.requests import Task, requests


def document(
    call: typer.Context,
    sources: Sources,
    task: Annotated[Task, typer.Option(help="What is asked.")] = Task.SUMMARY,
    context: Annotated[int, typer.Option(min=16, help="Tokens of the document.")] = 3000,
    data: Texts = None,
    kv: Formats = None,
    weight_bits: Widths = None,
    draft: Draft = None,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 192,
    rounds: Rounds = 5,
    transformers: Annotated[
        bool, typer.Option(help="Time transformers too, and measure KL to its float32.")
    ] = True,
    llama_cpp: LlamaCpp = False,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Summaries or edits of a long text, with and without drafts, beside the peers."""
    from bench.core.candidates import Readings, candidates
    from bench.document.comparison import Settings, compare

    check_draft(draft)
    text = passages.joined(passages.texts(data or ()))
    chosen = candidates(sources, kv or (), KVOptions(), ("int4",), Readings(weight_bits or ()))
    asked = requests(chosen[0].checkpoint.require_tokenizer(), task, text, context)
    with terminal.progress_bars() as progress:
        settings = Settings(draft, answer_tokens, rounds, transformers, llama_cpp)
        sections = compare(chosen, asked, settings, progress)
    report(call, sections, as_json, output)
