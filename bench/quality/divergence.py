"""What a cache format or packed weights cost in quality, against plain transformers in float32."""

import math
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import torch

from accel.utils.progress import Progress
from bench.core import log_probs, passages
from bench.core.candidates import Candidate, check_length, load_reference
from bench.core.log_probs import Passage, cross_entropy
from bench.core.results import Row, Section
from bench.core.tracking import tracked


class _Score(NamedTuple):
    position: int
    text: str
    kl: float
    agreement: float
    loss: float
    kv_bytes: int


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
    plain = load_reference(chosen[0])
    label = "KL, transformers float32"
    expected = [log_probs.plain_log_probs(plain, p) for _, p in tracked(cases, label, progress)]
    del plain

    rows: list[Row] = []
    for candidate in chosen:
        model, scores = candidate.load(), []
        for (name, passage), wanted in zip(cases, expected, strict=True):
            actual, kv_bytes = log_probs.decoded_log_probs(model, passage)
            agreement = float((wanted.argmax(-1) == actual.argmax(-1)).float().mean())
            loss = cross_entropy(actual, passage) - cross_entropy(wanted, passage)
            kl = log_probs.mean_kl(wanted, actual)
            scores.append(_Score(passage.position, name, kl, agreement, loss, kv_bytes))
            progress(f"KL, {candidate.name}", len(scores), len(cases))
        for position in positions:
            here = [score for score in scores if score.position == position]
            row: Row = {"setting": candidate.name, "kv_format": candidate.kv}
            row |= {"policy": candidate.policy, "position": position}
            row["kl"] = mean(s.kl for s in here)
            row |= {f"kl_{text}": mean(s.kl for s in here if s.text == text) for text in texts}
            row["kl_worst_passage"] = max(s.kl for s in here)
            row["top1_agreement"] = mean(s.agreement for s in here)
            for text in texts:
                loss = mean(s.loss for s in here if s.text == text)
                row[f"perplexity_ratio_{text}"] = math.exp(loss)
            if any(other.source.packing for other in chosen):
                row["weight_bytes"] = model.get_memory_footprint()
            row["kv_bytes"] = kv_bytes = round(mean(s.kv_bytes for s in here))
            row["saving_over_bfloat16"] = checkpoint.model_spec.bfloat16_bytes(length) / kv_bytes
            rows.append(row)
        del model
    title = (
        f"KL to float32 over {scored} tokens after {history:,} of history, "
        f"{count * len(texts)} passages"
    )
    return Section("divergence", title, rows)
