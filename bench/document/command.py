"""The `accel-bench document` command."""

from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, flags
from accel.config.draft import DraftOptions
from accel.config.model import MethodOptions
from accel.config.schema import validate
from bench.core import passages, reporting
from bench.core.reporting import REPEATABLE, Device, LlamaCpp, Output, Rounds, Sources
from bench.document.requests import Task, requests

# llama.cpp's types beside weights that are not packed.
DENSE = ("F16", "Q8_0")


@reporting.data_flags
@flags(MethodOptions, only=("kv", "weight_bits", "activation_bits", "draft"), repeatable=REPEATABLE)
def document(
    call: typer.Context,
    sources: Sources,
    task: Annotated[Task, typer.Option(help="What is asked.")] = Task.SUMMARY,
    context: Annotated[int, typer.Option(min=16, help="Tokens of the document.")] = 3000,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 192,
    rounds: Rounds = 5,
    transformers: Annotated[
        bool, typer.Option(help="Time transformers too, and measure KL to its float32.")
    ] = True,
    llama_cpp: LlamaCpp = False,
    llama_type: reporting.LlamaTypes = None,
    imatrix_data: reporting.ImatrixData = None,
    cache_dir: reporting.CacheDir = None,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Summaries or edits of a long text, with and without drafts, beside the peers."""
    from bench.core import devices, disk_cache
    from bench.core.candidates import candidates
    from bench.document.comparison import compare
    from bench.engines.llama_cpp.peers import Peers, Request
    from bench.speed.speculation import Settings

    validate(DraftOptions, {"draft": (draft := options.pop("draft"))})
    text = passages.joined(reporting.take_texts(options))
    with devices.using(device) as on, terminal.progress_bars() as progress:
        (request := Request(llama_cpp, llama_type, imatrix_data)).check(on)
        chosen = candidates(sources, options, ["int4"], device=on)
        asked = requests(chosen[0].checkpoint.require_tokenizer(), task, text, context)
        settings = Settings(draft, 1, answer_tokens, rounds, transformers)
        with disk_cache.opened(cache_dir, chosen[0].checkpoint) as cache:
            peers = Peers(request, chosen, [text], cache, progress, DENSE) if request else None
            sections = compare(chosen, asked, settings, peers, progress)
    reporting.report(call, sections, as_json, output, on)
