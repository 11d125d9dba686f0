"""What a cache format or packed weights cost in quality, against plain transformers in float32."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean

from bench.core.candidates import Candidate
from bench.core.results import Row, Section
from bench.core.sizes import weight_sizes
from bench.engines.llama_cpp.files import GgufFile
from bench.engines.scoring import Case, Score, Scorer


def divergence(chosen: Sequence[Candidate], peers: Sequence[GgufFile], scorer: Scorer) -> Section:
    cases, rows = scorer.cases, list[Row]()
    length, history = len(cases[0].passage.ids), cases[0].passage.history
    bfloat16 = chosen[0].checkpoint.model_spec.bfloat16_bytes(length)
    shows_weights = peers or any(candidate.source.packing for candidate in chosen)
    for candidate in chosen:
        model = candidate.load()
        named = {"setting": candidate.name, "kv_format": candidate.kv, "policy": candidate.policy}
        sizes = weight_sizes(model, candidate) if shows_weights else {}
        for row, scores in _by_position(cases, scorer.of_accel(candidate.name, model)):
            kv_bytes = round(mean(score.kv_bytes or 0 for score in scores))
            cache = {"kv_bytes": kv_bytes, "saving_over_bfloat16": bfloat16 / kv_bytes}
            rows.append(named | row | sizes | cache)
        del model
    for file in peers:
        named = {"setting": f"llama.cpp {file.kind}"}
        found = _by_position(cases, scorer.of_llama_cpp(file))
        rows += [named | row | file.sizes() for row, _ in found]
    count = sum(case.passage.position == cases[0].passage.position for case in cases)
    title = (
        f"KL to float32 over {length - history} tokens after {history:,} of history, "
        f"{count} passages"
    )
    return Section("divergence", title, rows)


def _by_position(
    cases: Sequence[Case], scores: Sequence[Score]
) -> Iterator[tuple[Row, list[Score]]]:
    """A row for each position, and the scores behind it."""
    for position in dict.fromkeys(case.passage.position for case in cases):
        by_text: dict[str, list[Score]] = {}
        for case, score in zip(cases, scores, strict=True):
            if case.passage.position == position:
                by_text.setdefault(case.text, []).append(score)
        here = [score for own in by_text.values() for score in own]
        row: Row = {"position": position, "kl": mean(s.kl for s in here)}
        row |= {f"kl_{text}": mean(s.kl for s in own) for text, own in by_text.items()}
        row["kl_worst_passage"] = max(s.kl for s in here)
        row["top1_agreement"] = mean(s.agreement for s in here)
        for text, own in by_text.items():
            row[f"perplexity_ratio_{text}"] = math.exp(mean(s.loss for s in own))
        yield row, here
