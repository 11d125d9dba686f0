"""What a cache format costs in quality, against plain transformers in float32.

Everything is scored in decode mode. One long forward would read no packed token, and so would
score a perfect zero.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.progress import Progress
from bench import passages
from bench.candidates import Candidate, check_length
from bench.results import Row, Section
from kvcache.codecs import MAX_DECODE_TOKENS


@dataclass(frozen=True)
class Passage:
    """`ids` `[tokens]` from `position` on. The first `history` of them are not scored."""

    ids: torch.Tensor
    history: int
    position: int = 0

    def inputs(self, start: int, stop: int) -> dict[str, torch.Tensor]:
        ids = self.ids[None, start:stop]
        return {
            "input_ids": ids,
            "position_ids": self.position + start + torch.arange(ids.shape[1])[None],
        }


@torch.no_grad()
def plain_log_probs(plain: Any, passage: Passage) -> torch.Tensor:
    """`[scored, vocabulary]`: the predictions that follow each scored token."""
    scored = len(passage.ids) - passage.history
    output = plain(**passage.inputs(0, len(passage.ids)), use_cache=False, logits_to_keep=scored)
    return output.logits[0].float().log_softmax(-1)


@torch.no_grad()
def decoded_log_probs(model: Any, passage: Passage) -> tuple[torch.Tensor, int]:
    """The same through accel's cache, in blocks that equal single steps, and the bytes held."""
    cache = accel.new_cache(model)
    forward = partial(model, **{CACHE_KEYWORD: cache})
    with cache.prefilling():
        forward(**passage.inputs(0, passage.history), logits_to_keep=1)
    logits = [
        forward(**passage.inputs(start, start + MAX_DECODE_TOKENS)).logits[0]
        for start in range(passage.history, len(passage.ids), MAX_DECODE_TOKENS)
    ]
    return torch.cat(logits).float().log_softmax(-1), cache.nbytes


def mean_kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """KL(expected ‖ actual) in nats, averaged over log-probabilities `[tokens, vocabulary]`."""
    return max(0.0, float((expected.exp() * (expected - actual)).sum(-1).mean()))


def divergence(
    chosen: Sequence[Candidate],
    texts: dict[str, str],
    history: int,
    scored: int,
    positions: Sequence[int],
    count: int,
    progress: Progress,
) -> Section:
    checkpoint, length = chosen[0].checkpoint, history + scored
    check_length(checkpoint, max(positions) + length)
    cases = [
        (name, Passage(torch.tensor(ids), history, position))
        for name, text in texts.items()
        for ids in passages.cut(checkpoint.require_tokenizer(), name, text, count, length)
        for position in positions
    ]
    plain, expected = checkpoint.load_plain(torch.float32), []
    for _, passage in cases:
        expected.append(plain_log_probs(plain, passage))
        progress("KL, transformers float32", len(expected), len(cases))
    del plain

    rows: list[Row] = []
    for candidate in chosen:
        model, scores = candidate.load(), []
        for (name, passage), wanted in zip(cases, expected, strict=True):
            actual, held = decoded_log_probs(model, passage)
            agreement = float((wanted.argmax(-1) == actual.argmax(-1)).float().mean())
            scores.append((passage.position, name, mean_kl(wanted, actual), agreement))
            progress(f"KL, {candidate.name}", len(scores), len(cases))
        for position in positions:
            here = [score[1:] for score in scores if score[0] == position]
            rows.append(
                {
                    "setting": candidate.name,
                    "position": position,
                    "kl": statistics.mean(kl for _, kl, _ in here),
                    **{
                        f"kl_{text}": statistics.mean(kl for name, kl, _ in here if name == text)
                        for text in texts
                    },
                    "kl_worst_passage": max(kl for _, kl, _ in here),
                    "top1_agreement": statistics.mean(agreement for _, _, agreement in here),
                    "kv_bytes": held,
                    "saving_over_bfloat16": checkpoint.geometry.bfloat16_bytes(length) / held,
                }
            )
    title = (
        f"KL to float32 over {scored} tokens after {history:,} of history, "
        f"{count * len(texts)} passages"
    )
    return Section("divergence", title, rows)
