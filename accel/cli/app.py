"""The `accel` command. Torch is imported inside the commands, so that help is quick."""

import json
import sys
from typing import Annotated

import typer

import accel
from accel.cli import terminal
from accel.cli.terminal import (
    KV,
    AsJson,
    Base,
    Data,
    Device,
    Draft,
    DType,
    Evict,
    Keep,
    KVBudget,
    KVTransform,
    Recent,
    Scan,
    ScanBits,
    ScanDir,
    ScanFrom,
    ScanKeys,
    Shortlist,
    Sinks,
    Source,
    WeightBits,
)
from accel.cli.train_drafter import train_drafter
from accel.options import (
    HELP,
    EvictOptions,
    KVOptions,
    ScanOptions,
    ServeOptions,
    WeightOptions,
    check_draft,
)

app = terminal.new_app("Make a language model decode faster in less memory.")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"accel {accel.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def compress(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a checkpoint folder.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="The bundle to write.")
    ],
    kv: KV = None,
    kv_transform: KVTransform = None,
    sinks: Sinks = None,
    recent: Recent = None,
    evict: Evict = None,
    keep: Keep = None,
    kv_budget: KVBudget = None,
    train_tokens: Annotated[int | None, typer.Option(help=HELP["train_tokens"])] = None,
    scan: Scan = None,
    scan_bits: ScanBits = None,
    scan_keys: ScanKeys = None,
    scan_from: ScanFrom = None,
    head: Annotated[str | None, typer.Option(help=HELP["head"])] = None,
    weights: Annotated[str | None, typer.Option(help=HELP["weights"])] = None,
    embedding: Annotated[str | None, typer.Option(help=HELP["embedding"])] = None,
    weight_bits: WeightBits = None,
    data: Data = None,
    rotations: Annotated[
        str | None, typer.Option(metavar="DIR", help="Import OSCAR's two rotation files from here.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", "--force", help="Replace an existing bundle.")
    ] = False,
    device: Device = None,
    dtype: DType = None,
) -> None:
    """Pack the KV cache, the head or the weights, or train a scorer, and write a bundle.

    If nothing else is asked for, --kv is int4. Without --data, the model writes its own text.
    """
    from accel.compression.inspection import describe, print_bundle
    from accel.io.bundle import Bundle

    with terminal.progress_bars() as progress:
        folder = accel.compress(
            model,
            output,
            kv=kv,
            kv_transform=kv_transform,
            sinks=sinks,
            recent=recent,
            evict=evict,
            keep=keep,
            kv_budget=kv_budget,
            train_tokens=train_tokens,
            scan=scan,
            scan_bits=scan_bits,
            scan_keys=scan_keys,
            scan_from=scan_from,
            head=head,
            weights=weights,
            embedding=embedding,
            weight_bits=weight_bits,
            data=data,
            rotations=rotations,
            overwrite=overwrite,
            device=device,
            dtype=dtype,
            progress=progress,
        )
    print_bundle(describe(Bundle.open(folder)))


app.command()(train_drafter)


@app.command()
def generate(
    source: Source,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    kv: KV = None,
    kv_transform: KVTransform = None,
    sinks: Sinks = None,
    recent: Recent = None,
    evict: Evict = None,
    keep: Keep = None,
    kv_budget: KVBudget = None,
    scan: Scan = None,
    scan_bits: ScanBits = None,
    scan_keys: ScanKeys = None,
    scan_from: ScanFrom = None,
    scan_dir: ScanDir = None,
    draft: Draft = None,
    weight_bits: WeightBits = None,
    shortlist: Shortlist = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool, typer.Option(help="Use the model's chat template, if it has one.")
    ] = True,
    device: Device = None,
    dtype: DType = None,
    base: Base = None,
) -> None:
    """Stream the answer to a prompt. Its speed and cache size go to standard error."""
    import torch
    from transformers import TextStreamer

    from accel.data.prompts import encode_prompt
    from accel.data.samples import decode_text
    from accel.hf import generation
    from accel.hf.loading import load_located
    from accel.hf.model import runtime_of
    from accel.io.bundle import locate

    chosen = KVOptions(kv, kv_transform, sinks, recent)
    reading = WeightOptions(weight_bits, shortlist)
    evicting = EvictOptions(evict, keep, kv_budget)
    sparse = ScanOptions(scan, scan_bits, scan_keys, scan_from, scan_dir)
    check_draft(draft)
    text = decode_text(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    if not text.strip():
        raise accel.AccelError("the prompt is empty")
    checkpoint, bundle = locate(source, base)
    tokenizer = checkpoint.require_tokenizer()
    text = text.encode("utf-8", "replace").decode()
    ids = encode_prompt(tokenizer, text) if chat else tokenizer(text, verbose=False).input_ids
    room = checkpoint.model_spec.context - len(ids)
    if room < 1:
        raise accel.AccelError(
            f"the prompt is {len(ids)} tokens long, and the model's context of "
            f"{checkpoint.model_spec.context} must hold the answer too"
        )

    model = load_located(
        checkpoint.read_as(reading), bundle, chosen, device, dtype, draft, evicting, sparse
    )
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
        **(
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        ),
    )
    stats = accel.stats(model)
    if stats.new_tokens == room < max_new_tokens:
        terminal.note("accel: warning: the answer ends where the model's context does")
    speed = (
        f" at {(stats.new_tokens - 1) / stats.decode_seconds:.1f} tokens/s"
        if stats.new_tokens > 1
        else ""
    )
    runtime = runtime_of(model)
    passes = f" in {stats.target_passes} passes" if runtime.sources else ""
    policy = f" with {runtime.eviction.settings}" if runtime.eviction else ""
    terminal.note(
        f"{len(ids)} tokens read in {stats.prompt_seconds:.2f} s, "
        f"{stats.new_tokens} written{passes}{speed}; "
        f"{runtime.settings} cache of {terminal.size(stats.kv_bytes)}{policy}; "
        f"{stats.kernels} kernels"
    )


@app.command(context_settings={"allow_extra_args": True})
def serve(
    call: typer.Context,
    source: Source,
    kv: KV = None,
    kv_transform: KVTransform = None,
    sinks: Sinks = None,
    recent: Recent = None,
    evict: Evict = None,
    keep: Keep = None,
    kv_budget: KVBudget = None,
    scan: Scan = None,
    scan_bits: ScanBits = None,
    scan_keys: ScanKeys = None,
    scan_from: ScanFrom = None,
    scan_dir: ScanDir = None,
    draft: Draft = None,
    weight_bits: WeightBits = None,
    shortlist: Shortlist = None,
    pool_gb: Annotated[float | None, typer.Option(help=HELP["pool_gb"])] = None,
    learn: Annotated[str | None, typer.Option(metavar="DIR", help=HELP["learn"])] = None,
    learn_share: Annotated[float | None, typer.Option(help=HELP["learn_share"])] = None,
    learn_gb: Annotated[float | None, typer.Option(help=HELP["learn_gb"])] = None,
    learn_device: Annotated[str | None, typer.Option(help=HELP["learn_device"])] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 30000,
    device: Device = None,
    dtype: DType = None,
    base: Base = None,
) -> None:
    """Start SGLang's OpenAI-compatible server on accel. SGLang's own flags go after --."""
    from accel.sglang import launch

    options = ServeOptions(
        *(kv, kv_transform, sinks, recent, draft, base, pool_gb, weight_bits, shortlist),
        *(evict, keep, kv_budget, scan, scan_bits, scan_keys, scan_from, scan_dir),
        *(learn, learn_share, learn_gb, learn_device),
    )
    shared = {"host": host, "port": port, "device": device, "dtype": dtype}
    flags = [f"--{name}={value}" for name, value in shared.items() if value is not None]
    launch.serve(source, options, [*flags, *call.args])


@app.command()
def inspect(
    bundle: Annotated[str, typer.Argument(metavar="DIR", help="A bundle.")], as_json: AsJson = False
) -> None:
    """Show what a bundle holds and what it saves."""
    from accel.compression.inspection import describe, print_bundle
    from accel.io.bundle import Bundle

    description = describe(Bundle.open(bundle))
    if as_json:
        typer.echo(json.dumps(description, indent=2))
    else:
        print_bundle(description)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Try the kernels and the host on this machine, and say why any does not work."""
    from accel.cli.doctor import FAILED, examine

    findings = examine()
    if as_json:
        typer.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        terminal.print_rows(findings)
    if any(finding.state == FAILED for finding in findings):
        raise typer.Exit(1)


def main() -> None:
    terminal.run(app, "accel")
