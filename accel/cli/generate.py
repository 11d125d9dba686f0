"""The `accel generate` command."""

import sys
from typing import Annotated, Any

import typer

import accel
from accel.cli import terminal
from accel.cli.flags import Source, flags
from accel.config.model import LoadOptions, hub_options
from accel.config.schema import validate
from accel.utils.units import size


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
    **given: Any,
) -> None:
    """Stream the answer to a prompt. Its speed and cache size go to standard error."""
    import torch
    from transformers import TextStreamer

    from accel.data.encoding import decode_text
    from accel.data.prompts import encode_prompt
    from accel.hf import generation
    from accel.hf.loading import load
    from accel.hf.model import runtime_of
    from accel.resolve import locate

    options = validate(LoadOptions, given)
    text = decode_text(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    if not text.strip():
        raise accel.AccelError("the prompt is empty")
    checkpoint, bundle = locate(source, options.get("base"), **hub_options(options))
    tokenizer = checkpoint.require_tokenizer()
    text = text.encode("utf-8", "replace").decode()
    ids = encode_prompt(tokenizer, text) if chat else tokenizer(text, verbose=False).input_ids
    room = checkpoint.model_spec.context - len(ids)
    if room < 1:
        raise accel.AccelError(
            f"the prompt is {len(ids)} tokens long, and the model's context of "
            f"{checkpoint.model_spec.context} must hold the answer too"
        )

    model = load(checkpoint, bundle, options)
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
    terminal.note(
        f"{len(ids)} tokens read in {stats.prompt_seconds:.2f} s, "
        f"{stats.new_tokens} written{passes}{speed}; "
        f"{runtime.parts.kv.settings} cache of {size(stats.kv_bytes)}{policy}; "
        f"{stats.kernels} kernels"
    )
