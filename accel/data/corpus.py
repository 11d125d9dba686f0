"""Tokens to calibrate and train on: from the user's samples, or written by the model itself."""

import hashlib
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from accel.data import built_in, prompts
from accel.data.samples import Sample
from accel.errors import warn
from accel.utils.progress import Progress

MAX_TOKENS = 8192
# With fewer tokens than this, a head's covariance is close to singular.
MIN_TOKENS = 1024
SEQUENCE_TOKENS = 1024
ANSWER_TOKENS = 256
PIECE_CHARACTERS = 2000
ANSWER_BATCH = 16
TRAINING_ANSWER_TOKENS, TRAINING_BATCH = 224, 48
# A draw ends with a whole sequence and its answer, so it may pass its count by this much.
DRAW_MARGIN = SEQUENCE_TOKENS + TRAINING_ANSWER_TOKENS
# Only one prompt in this many gets the chat template, whose system prompt would fill the text.
CHAT_EVERY = 4
# A sequence is a repetition if under this share of its runs of so many tokens are new.
LEAST_NOVELTY, RUN_TOKENS = 0.1, 4


def calibration_sequences(
    model: Any, tokenizer: Any, samples: Sequence[Sample], context: int, progress: Progress
) -> list[list[int]]:
    """Token ids to calibrate on. The model answers every prompt that has no answer."""
    limit = min(SEQUENCE_TOKENS, context)
    answer_tokens = min(ANSWER_TOKENS, limit // 2)
    finished, questions = choose(tokenizer, samples, limit, answer_tokens)
    if sum(map(len, finished)) + len(questions) * answer_tokens < MIN_TOKENS:
        if samples:
            warn(f"the data has under {MIN_TOKENS} tokens, so the model's own text is added")
        questions += [
            prompts.encode_prompt(tokenizer, prompt)
            if tokenizer
            else prompts.arbitrary_ids(8, model.config.get_text_config().vocab_size, 8 * index)
            for index, prompt in enumerate(prompts.PROMPTS)
        ]
    return finished + _answers(model, questions, limit, answer_tokens, ANSWER_BATCH, progress)


def training_sequences(
    writer: Callable[[], Any],
    tokenizer: Any,
    samples: Sequence[Sample],
    context: int,
    tokens: int,
    progress: Progress,
    is_varied: bool = False,
    skipped: int = 0,
) -> list[list[int]]:
    """About `tokens` tokens. The model, which `writer` loads, generates what the samples lack.

    Weights need text that `is_varied`: it has no repeated samples, and half of what the model
    writes are documents. A draw has none of another's text if it has `skipped` that one's tokens
    and a `DRAW_MARGIN`.
    """
    limit = min(SEQUENCE_TOKENS, context)
    answer_tokens = min(TRAINING_ANSWER_TOKENS, limit // 2)
    finished, questions = choose(
        tokenizer, samples, limit, answer_tokens, tokens, is_varied, skipped
    )
    asked = sum(min(len(question) + answer_tokens, limit) for question in questions)
    lacking = tokens - sum(map(len, finished)) - asked
    if samples and lacking > 0:
        kind = "tokens without its repetitions" if is_varied else "tokens"
        cause = "is used up" if skipped else f"has under {tokens} {kind}"
        warn(f"the data {cause}, so the model's own text is added")
    model: Any = writer() if questions or lacking > 0 else None
    texts = itertools.chain(() if skipped else prompts.PROMPTS, built_in.prompts(skipped))
    openings = built_in.openings(skipped)
    while lacking > 0:
        if not tokenizer:
            question = prompts.arbitrary_ids(
                8, model.config.get_text_config().vocab_size, skipped + 8 * len(questions)
            )
        elif is_varied and len(questions) % 2:
            question = tokenizer(next(openings)).input_ids
        elif len(questions) % CHAT_EVERY:
            question = tokenizer(next(texts)).input_ids
        else:
            question = prompts.encode_prompt(tokenizer, next(texts))
        questions.append(question)
        lacking -= min(len(question) + answer_tokens, limit)
    answered = _answers(model, questions, limit, answer_tokens, TRAINING_BATCH, progress, skipped)
    sequences = finished + answered
    return random.Random(0).sample(sequences, len(sequences))


def manifest_entry(sequences: Sequence[Sequence[int]], source: str) -> dict[str, Any]:
    """The manifest entry that identifies the text."""
    digest = hashlib.sha256(str(sequences).encode()).hexdigest()
    return {"source": source, "tokens": sum(map(len, sequences)), "tokens_sha256": digest}


def choose(
    tokenizer: Any,
    samples: Sequence[Sample],
    limit: int,
    answer_tokens: int,
    most: int = MAX_TOKENS,
    skips_repeats: bool = False,
    skipped: int = 0,
) -> tuple[list[list[int]], list[list[int]]]:
    """Finished sequences and open questions, drawn from all over the data.

    Those that would begin within the first `skipped` tokens are left out.
    """
    pieces = [
        (sample, start)
        for sample in samples
        for start in range(0, len(sample.text) or 1, PIECE_CHARACTERS)
    ]
    random.Random(0).shuffle(pieces)
    finished, questions, tokens = list[list[int]](), list[list[int]](), 0
    seen: set[tuple[int, ...]] = set()
    for sample, start in pieces:
        if tokens >= most:
            break
        if sample.messages:
            ids = prompts.encode_chat(tokenizer, sample.messages, sample.tools)[:limit]
        else:
            text = sample.text[start : start + PIECE_CHARACTERS]
            ids = tokenizer(text, verbose=False).input_ids[:limit]
        if skips_repeats:
            runs = {tuple(ids[at : at + RUN_TOKENS]) for at in range(len(ids))}
            if len(runs - seen) < LEAST_NOVELTY * len(ids):
                continue
            seen |= runs
        is_open = bool(sample.messages and sample.messages[-1]["role"] != "assistant")
        # A long question is cut, to leave room for its answer.
        size = min(len(ids) + answer_tokens * is_open, limit)
        if not is_open and size <= 8:
            continue
        if skipped > 0:
            skipped -= size
        else:
            (questions if is_open else finished).append(ids)
            tokens += size
    return finished, questions


def _answers(
    model: Any,
    questions: list[list[int]],
    limit: int,
    tokens: int,
    size: int,
    progress: Progress,
    seed: int = 0,
) -> list[list[int]]:
    """Extend each question by `tokens` tokens, to at most `limit`, in batches of `size`."""
    steps, done = math.ceil(len(questions) / size) * tokens, itertools.count(1)

    def count_step(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        progress("Writing text", next(done), steps)
        return scores

    # Sampling gives more varied text than greedy decoding, which soon repeats itself.
    config = GenerationConfig(
        do_sample=True,
        temperature=1.0,
        top_k=50,
        top_p=1.0,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=0,
    )
    sequences = []
    for first in range(0, len(questions), size):
        batch = [question[: limit - tokens] for question in questions[first : first + size]]
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(q)) + q for q in batch], device=model.device)
        mask = ids.new_tensor([[0] * (width - len(q)) + [1] * len(q) for q in batch])
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            out = model.generate(ids, config, attention_mask=mask, logits_processor=[count_step])
        sequences += [q + answer for q, answer in zip(batch, out[:, width:].tolist(), strict=True)]
    return sequences
