"""The `accel generate` command."""

import sys
import time
from typing import Annotated, Any

import typer

import accel
from accel.cli import terminal
from accel.cli.flags import Source, flags
from accel.config.documents import COMEM, FolderOptions, check_folder
from accel.config.model import LoadOptions, hub_options
from accel.config.schema import options_of, validate
from accel.utils.units import size


@flags(FolderOptions)
@flags(LoadOptions)
def generate(
    source: Source,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool, typer.Option(help="Use the model's chat template, if it has one.")
    ] = True,
    document: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="A text file that the prompt is about. Repeatable.",
            rich_help_panel="Documents",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Stream the answer to a prompt. Its speed and cache size go to standard error."""
    import torch
    from transformers import TextStreamer

    from accel.cli import documents
    from accel.data.encoding import decode_text
    from accel.data.prompts import encode_prompt
    from accel.hf import generation
    from accel.hf.cache import CACHE_KEYWORD
    from accel.hf.loading import load
    from accel.hf.model import runtime_of
    from accel.resolve import locate, resolve

    folder = validate(FolderOptions, {name: given.pop(name) for name in options_of(FolderOptions)})
    options = validate(LoadOptions, given)
    check_folder(folder)
    if folder and not document:
        raise accel.AccelError("document_dir applies to documents; give one with --document")
    texts = documents.read_texts(document or ())
    text = decode_text(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    if not text.strip():
        raise accel.AccelError("the prompt is empty")
    checkpoint, bundle = locate(source, options.get("base"), **hub_options(options))
    tokenizer = checkpoint.require_tokenizer()
    text = text.encode("utf-8", "replace").decode()
    ids = encode_prompt(tokenizer, text) if chat else tokenizer(text, verbose=False).input_ids
    if len(ids) >= (context := checkpoint.model_spec.context):
        raise accel.AccelError(
            f"the prompt is {len(ids)} tokens long, and the model's context of "
            f"{context} must hold the answer too"
        )
    recalls = resolve(options, bundle).documents == COMEM
    if texts and not recalls:
        parts = documents.prompt_parts(tokenizer, texts, text, chat, context)

    model = load(checkpoint, bundle, options)
    started, cache, tokens_read = time.perf_counter(), None, len(ids)
    if texts:
        with terminal.progress_bars() as progress:
            if recalls:
                found = documents.recalled(model, tokenizer, texts, text, chat, folder, progress)
            else:
                found = documents.composed(model, parts, folder, progress)
        ids, cache = found.ids, found.cache
        tokens_read = found.tokens_read + len(ids) - cache.get_seq_length()
    room, seconds = max(1, context - len(ids)), time.perf_counter() - started
    sampling = generation.SAMPLING_SETTINGS if temperature else ()
    generation.with_plain_generation(model, tokenizer, generation.ANSWER_SETTINGS + sampling)
    torch.manual_seed(torch.seed() if seed is None else seed)
    inputs = torch.tensor([ids], device=model.device)
    model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(max_new_tokens, room),
        tokenizer=tokenizer,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        do_sample=bool(temperature),
        **({"temperature": temperature} if temperature else {}),
        **({CACHE_KEYWORD: cache} if cache else {}),
    )
    stats = accel.stats(model)
    if stats.new_tokens == room < max_new_tokens:
        terminal.note("accel: warning: the answer ends where the model's context does")
    decoded = stats.new_tokens - 1
    speed = f" at {decoded / stats.decode_seconds:.1f} tokens/s" if decoded > 0 else ""
    runtime = runtime_of(model)
    masked = stats.drafts.model_passes
    passes = f" in {stats.target_passes + masked} passes" if runtime.sources else ""
    policy = f" with {runtime.parts.eviction.settings}" if runtime.parts.eviction else ""
    whole = f" for a prompt of {len(ids)}" if tokens_read != len(ids) else ""
    terminal.note(
        f"{tokens_read} tokens read{whole} in {seconds + stats.prompt_seconds:.2f} s, "
        f"{stats.new_tokens} written{passes}{speed}; "
        f"{runtime.parts.kv.settings} cache of {size(stats.kv_bytes)}{policy}; "
        f"{stats.kernels} kernels"
    )
