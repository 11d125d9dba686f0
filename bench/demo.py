"""`python -m bench.demo`: one question about a long document, with and without accel."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import accel
from accel.cli import terminal
from accel.config.draft import AUTO
from accel.data import prompts
from accel.hf.generation import with_plain_generation
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import passages, results, tasks
from bench.core.candidates import BFLOAT16, FLOAT32, candidates, check_length, load_peer
from bench.core.log_probs import Passage, decoded_log_probs, mean_kl, plain_log_probs
from bench.core.tracking import tracked
from bench.engines.decoding import Generating
from bench.speed.decoding import compare_engines
from bench.speed.speculation import Settings, speculation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "Note: the reference manual was last revised by the Lisbon office, under ticket 48213."
QUESTION = "Under which ticket number was the reference manual last revised, and by which office?"
FORMATS = ("exact", "int4", "int2")
ANSWER_TOKENS = 32
SCORED_TOKENS = 256
KL_HISTORY = 512
ROUNDS, ROUND_TOKENS = 5, 12
TASK_ROUNDS, TASK_TOKENS = 3, 128

app = terminal.new_app("")


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="A hub id or a checkpoint folder.")] = MODEL,
    tokens: Annotated[int, typer.Option(min=64, help="The document's length.")] = 4096,
) -> None:
    """Calibrate a model, ask it about a long document, and compare accel with transformers."""
    terminal.note(f"Fetching {model} ...")
    checkpoint = Checkpoint.find(model)
    tokenizer = checkpoint.require_tokenizer()
    ids = torch.tensor([prompts.encode_prompt(tokenizer, _prompt(tokenizer, tokens))])
    check_length(checkpoint, ids.shape[1] + ANSWER_TOKENS + (ROUNDS + 1) * ROUND_TOKENS)

    with tempfile.TemporaryDirectory() as folder, terminal.progress_bars() as progress:
        bundle = accel.compress(model, Path(folder) / "bundle", device="cpu", progress=progress)
        models = {FLOAT32: load_peer(checkpoint, torch.float32)}
        models |= {
            f"accel {kv}": with_plain_generation(
                accel.load(bundle, kv=kv, device="cpu"), checkpoint.tokenizer
            )
            for kv in FORMATS
        }
        engines, answers = {}, {}
        for name, loaded in tracked(models.items(), "Reading the document", progress):
            engines[name] = Generating(loaded, ids)
            answers[name] = _answer(engines[name], tokenizer, ids.shape[1])
        half = engines[FLOAT32].continued_by(load_peer(checkpoint, torch.bfloat16))
        rows = compare_engines({BFLOAT16: half} | engines, 1, ROUND_TOKENS, ROUNDS, progress)
        divergences = _divergences(models, tokenizer, progress)
        exact = candidates([model], {"kv": "exact"})
        work = tasks.tasks(tokenizer, (), ["edit", "maths"])
        settings = Settings(AUTO, 1, TASK_TOKENS, TASK_ROUNDS)
        drafting = speculation(exact, work, settings, progress)[0]

    screen = terminal.console()
    screen.print(f"\nThe document: {tokens:,} tokens of Python's language reference, and this:")
    screen.print(f"  {FACT}\nThe question:\n  {QUESTION}\n")
    for name, answer in answers.items():
        screen.print(f"{name}:\n  {answer}")
    title = (
        f"{checkpoint.name} after {ids.shape[1]:,} tokens: median (lowest–highest) of {ROUNDS} "
        f"rounds. KL is over {SCORED_TOKENS} tokens after {KL_HISTORY}, on prose and code."
    )
    rows = [row | {"kl": divergences.get(row["engine"])} for row in rows]
    results.print_sections([results.Section("demo", title, rows), drafting])


def _prompt(tokenizer: Any, tokens: int) -> str:
    (ids,) = passages.cut(tokenizer, "the document", passages.language_reference(), 1, tokens)
    paragraphs = tokenizer.decode(ids, skip_special_tokens=True).split("\n\n")
    paragraphs.insert(len(paragraphs) * 3 // 4, FACT)
    return "\n\n".join([*paragraphs, f"Question: {QUESTION}"])


def _answer(engine: Generating, tokenizer: Any, prompt_tokens: int) -> str:
    engine.decode(ANSWER_TOKENS - 1)
    written = engine.ids[0, prompt_tokens:].tolist()
    if tokenizer.eos_token_id in written:
        written = written[: written.index(tokenizer.eos_token_id)]
    return " ".join(tokenizer.decode(written).split())


def _divergences(models: dict[str, Any], tokenizer: Any, progress: Progress) -> dict[str, float]:
    cases = [
        Passage(torch.tensor(ids), KL_HISTORY)
        for name, text in passages.texts().items()
        for ids in passages.cut(tokenizer, name, text, 2, KL_HISTORY + SCORED_TOKENS)
    ]
    expected = torch.cat([plain_log_probs(models[FLOAT32], case) for case in cases])
    divergences = {FLOAT32: 0.0}
    for name, model in tracked(list(models.items())[1:], "Scoring KL", progress):
        actual = torch.cat([decoded_log_probs(model, case)[0] for case in cases])
        divergences[name] = mean_kl(expected, actual)
    return divergences


if __name__ == "__main__":
    terminal.run(app, "demo")
