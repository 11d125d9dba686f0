"""What was drafted and accepted in the speculation benchmark."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

from bench.core.results import Row, Section
from bench.engines.answering import Answers
from drafters.control.stats import DraftStats

SLOTS_SHOWN = 8
REPEATED_RUN, LOOP_RUN = 8, 16


def pooled(answers: Sequence[Answers]) -> DraftStats:
    return sum((answer.drafts for answer in answers), DraftStats())


def repetition(answers: Sequence[Answers]) -> float:
    """The share of tokens that complete an 8-gram seen earlier in the same answer."""
    rows = [row for answer in answers for row in answer.rows]
    runs = [list(zip(*(row[at:] for at in range(REPEATED_RUN)), strict=False)) for row in rows]
    return sum(len(ngrams) - len(set(ngrams)) for ngrams in runs) / max(1, sum(map(len, rows)))


def loop_start(row: Sequence[int]) -> int:
    """Where an answer first begins to say 16 of its tokens again, or else a larger number."""
    firsts: dict[tuple[int, ...], int] = {}
    for start in range(len(row) - LOOP_RUN + 1):
        if firsts.setdefault(tuple(row[start : start + LOOP_RUN]), start) < start:
            return max(2, start)
    return sys.maxsize


def sections(answers: Mapping[tuple[str, str], Sequence[Answers]]) -> list[Section]:
    """`answers` is keyed by task and engine."""
    rounds: list[Row] = []
    sources: list[Row] = []
    engines: defaultdict[str, DraftStats] = defaultdict(DraftStats)
    for (task, engine), batches in answers.items():
        if not (stats := pooled(batches)).rounds:
            continue
        engines[engine] += stats
        seconds = sum(answer.seconds for answer in batches)
        rounds.append(
            {
                "task": task,
                "engine": engine,
                "acceptance_length": stats.tokens / stats.rounds,
                "drafting_share": stats.draft_seconds / seconds,
                "verifying_share": stats.verify_seconds / seconds,
                "repetition": repetition(batches),
            }
        )
        sources += [{"task": task, "engine": engine} | row for row in _by_source(stats)]
    contexts = [
        {"engine": engine, "context_up_to": length, "rounds": count}
        | {"acceptance_length": stats.tokens_at[length] / count}
        for engine, stats in engines.items()
        for length, count in sorted(stats.rounds_at.items())
    ]
    return [
        Section("acceptance", "Tokens for each round, pooled, and shares of the time", rounds),
        Section(
            "sources",
            "Each source's drafts: the share accepted of those verified, by depth",
            sources,
        ),
        Section("contexts", "By the length of the context, over all tasks", contexts),
    ]


def _by_source(stats: DraftStats) -> list[Row]:
    rows = []
    for source in sorted({source for source, _ in stats.verified}):
        accepted = sum(n for (name, _), n in stats.accepted.items() if name == source)
        verified = sum(n for (name, _), n in stats.verified.items() if name == source)
        row: Row = {
            "source": source,
            "verified_per_round": verified / stats.rounds,
            "accepted_per_round": accepted / stats.rounds,
        }
        for slot in range(SLOTS_SHOWN):
            if verified := stats.verified[source, slot]:
                row[f"slot_{slot + 1}"] = stats.accepted[source, slot] / verified
        rows.append(row)
    return rows
