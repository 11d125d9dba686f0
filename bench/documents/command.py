"""The `accel-bench documents` command."""

import random
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, flags
from accel.config.kv import KVOptions
from accel.config.schema import validate
from accel.errors import AccelError
from bench.core.reporting import Device, Output, Rounds, Sources, data_flags, report, take_texts


class Part(StrEnum):
    SAVED, STORED, PICKING, MEMORY = "saved", "stored", "picking", "memory"


# The numbers of documents that a question picks among, and the questions about each set.
COUNTS, QUESTIONS_IN_A_SET = (2, 4, 6, 8), 16


@data_flags
@flags(KVOptions)
def documents(
    call: typer.Context,
    sources: Sources,
    only: Annotated[
        list[Part] | None, typer.Option(help="What to measure (default: all). Repeatable.")
    ] = None,
    saved_tokens: Annotated[int, typer.Option(min=2, help="The saved cache's length.")] = 7500,
    count: Annotated[int, typer.Option(min=2, max=8, help="The documents that are timed.")] = 4,
    tokens: Annotated[int, typer.Option(min=1, help="The length of each of those.")] = 1000,
    sets: Annotated[
        int, typer.Option(min=1, help="Sets of 2, 4, 6 and 8 documents to pick among, in all.")
    ] = 16,
    set_tokens: Annotated[int, typer.Option(min=1, help="The length of each of those.")] = 500,
    recomputed: Annotated[
        float, typer.Option(min=0, max=1, help="The share of tokens that a baseline reads again.")
    ] = 0.15,
    comem: Annotated[bool, typer.Option(help="Compare CoMem in those two parts as well.")] = True,
    memory_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A memory's size (default 10000 and 100000). Repeatable."),
    ] = None,
    facts: Annotated[int, typer.Option(min=1, max=96, help="The facts in a memory.")] = 64,
    url: Annotated[
        str | None,
        typer.Option(help="Time only this server, which runs the model with --document-dir."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="ACCEL_API_KEY", help="The server's.")
    ] = None,
    work: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="The disk to measure on."),
    ] = None,
    rounds: Rounds = 5,
    device: Device = None,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Saved caches, joined documents and a memory against full prefill: time, bytes, accuracy."""
    from accel.data.framing import encode
    from accel.resolve import locate
    from bench.core import devices
    from bench.core.candidates import check_length
    from bench.documents import accuracy, first_token, questions
    from bench.documents.methods import load_models, methods_of
    from bench.serving.client import Client

    text = "\n\n".join(take_texts(options).values())
    checkpoint, asked, sections = locate(sources[0])[0], set(only or Part), []
    tokenizer = checkpoint.require_tokenizer()
    call.params.pop("api_key")
    if url:
        if only:
            raise AccelError("--url times the server alone, and does not go with --only")
        case = questions.case_of(
            tokenizer, text, count, tokens, random.SystemRandom().getrandbits(32)
        )
        with terminal.progress_bars() as progress:
            client = Client(url, None, api_key, 3600)
            sections = [first_token.served(client, tokenizer, case, rounds, progress)]
        report(call, sections, as_json, output)
        return

    counts = [COUNTS[seed % len(COUNTS)] for seed in range(sets * (Part.PICKING in asked))]
    cases = [questions.case_of(tokenizer, text, n, set_tokens, at) for at, n in enumerate(counts)]
    timed = [questions.case_of(tokenizer, text, count, tokens, 0)] if Part.STORED in asked else []
    sizes = (memory_tokens or (10_000, 100_000)) if Part.MEMORY in asked else ()
    long = [questions.long_case(tokenizer, text, size, facts) for size in sizes]
    saved = questions.passage(
        tokenizer, text, saved_tokens * (Part.SAVED in asked), random.Random(0)
    )
    ids = encode(tokenizer, saved)
    lengths = [sum(map(len, case.documents)) for case in (*cases, *timed)]
    check_length(checkpoint, max([len(ids), *lengths]) + questions.ROOM)
    with (
        devices.using(device) as on,
        terminal.progress_bars() as progress,
        TemporaryDirectory(prefix="accel-bench-", dir=work) as scratch,
    ):
        models = load_models(sources, {**validate(KVOptions, options), "device": on})
        methods, folder = methods_of(models, recomputed, comem), Path(scratch)
        if ids:
            sections.append(first_token.saved_cache(models, ids, folder, rounds, progress))
        for case in timed:
            given = (case, folder, rounds, progress)
            sections.append(first_token.stored_documents(models, methods, *given))
        if cases:
            sections.append(accuracy.picking(methods, cases, QUESTIONS_IN_A_SET, folder, progress))
        if long:
            sections.append(accuracy.remembering(models, long, folder, progress))
    report(call, sections, as_json, output, on)
