"""What a cache format or packed weights cost in quality, against plain transformers in float32."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel.utils.progress import Progress
from bench.core import passages
from bench.core.candidates import Candidate, check_length
from bench.core.log_probs import Passage, decoded_log_probs, mean_kl, plain_log_probs, surprise
from bench.core.results import Row, Section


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
                    "saving_over_bfloat16": checkpoint.model_spec.bfloat16_bytes(length) / held,
                }
            )
    title = (
        f"KL to float32 over {scored} tokens after {history:,} of history, "
        f"{count * len(texts)} passages"
    )
    return Section("divergence", title, rows)
