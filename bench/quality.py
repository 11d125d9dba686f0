"""What a cache format or packed weights cost in quality, against plain transformers in float32."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import accel
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.progress import Progress
from bench import passages
from bench.candidates import Candidate, check_length
from bench.results import Row, Section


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
            "position_ids": self.position + start + torch.arange(ids.shape[1]).to(ids)[None],
        }


@torch.no_grad()
def plain_log_probs(plain: Any, passage: Passage, cache: Any = None) -> torch.Tensor:
    """`[scored, vocabulary]`: the predictions that follow each scored token.

    A `cache` holds the beginning of the history.
    """
    start, stop = 0 if cache is None else cache.get_seq_length(), len(passage.ids)
    caching = {"use_cache": False} if cache is None else {CACHE_KEYWORD: cache}
    output = plain(**passage.inputs(start, stop), logits_to_keep=stop - passage.history, **caching)
    return output.logits[0].float().log_softmax(-1)


def decoded_log_probs(model: Any, passage: Passage) -> tuple[torch.Tensor, int]:
    """The same through accel's cache, in blocks that equal single steps, and the bytes held."""
    cache = prefilled(model, passage)
    return continued(model, passage, cache), cache.nbytes


@torch.no_grad()
def prefilled(model: Any, passage: Passage, cache: PagedCache | None = None) -> PagedCache:
    """A new cache of the history, or `cache` with the rest of it."""
    cache = accel.new_cache(model) if cache is None else cache
    if (start := cache.get_seq_length()) < passage.history:
        inputs = passage.inputs(start, passage.history)
        with cache.prefilling():
            model(**inputs, logits_to_keep=1, **{CACHE_KEYWORD: cache})
    return cache


@torch.no_grad()
def continued(model: Any, passage: Passage, cache: PagedCache) -> torch.Tensor:
    """`[scored, vocabulary]`, after the history in `cache`."""
    inputs = passage.inputs(passage.history, len(passage.ids))
    return model(**inputs, **{CACHE_KEYWORD: cache}).logits[0].float().log_softmax(-1)


def mean_kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """KL(expected ‖ actual) in nats, averaged over log-probabilities `[tokens, vocabulary]`."""
    return max(0.0, float((expected.exp() * (expected - actual)).sum(-1).mean()))


def surprise(log_probs: torch.Tensor, passage: Passage) -> float:
    """The mean loss in nats of `log_probs` `[scored, vocabulary]`, whose last has no next token."""
    following = passage.ids[passage.history + 1 :, None]
    return -float(log_probs[:-1].gather(1, following).sum()) / max(1, len(following))


class _Score(NamedTuple):
    position: int
    text: str
    kl: float
    agreement: float
    loss: float
    held: int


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
            loss = surprise(actual, passage) - surprise(wanted, passage)
            kl = mean_kl(wanted, actual)
            scores.append(_Score(passage.position, name, kl, agreement, loss, held))
            progress(f"KL, {candidate.name}", len(scores), len(cases))
        for position in positions:
            here = [score for score in scores if score.position == position]
            by_text = {text: [s for s in here if s.text == text] for text in texts}
            held = round(statistics.mean(s.held for s in here))
            perplexities = {
                f"perplexity_ratio_{text}": math.exp(statistics.mean(s.loss for s in own))
                for text, own in by_text.items()
            }
            weights = {"weight_bytes": model.get_memory_footprint()}
            rows.append(
                {
                    "setting": candidate.name,
                    "kv_format": candidate.kv,
                    "policy": candidate.policy,
                    "position": position,
                    "kl": statistics.mean(s.kl for s in here),
                    **{f"kl_{t}": statistics.mean(s.kl for s in own) for t, own in by_text.items()},
                    "kl_worst_passage": max(s.kl for s in here),
                    "top1_agreement": statistics.mean(s.agreement for s in here),
                    **perplexities,
                    **(weights if any(own.source.packing for own in chosen) else {}),
                    "kv_bytes": held,
                    "saving_over_bfloat16": checkpoint.geometry.bfloat16_bytes(length) / held,
                }
            )
    title = (
        f"KL to float32 over {scored} tokens after {history:,} of history, "
        f"{count * len(texts)} passages"
    )
    return Section("divergence", title, rows)
