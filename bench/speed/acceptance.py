"""What was drafted and accepted in the speculation benchmark."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from bench.core.results import Row, Section
from bench.engines.answering import Answers
from drafters.control.stats import DraftStats

SLOTS_SHOWN = 8
REPEATED_RUN = 8


def pooled(answers: Sequence[Answers]) -> DraftStats:
    return sum((answer.drafts for answer in answers), DraftStats())


def repetition(answers: Sequence[Answers]) -> float:
    """The share of tokens that end a run of 8 which their answer has had before."""
    rows = [row for answer in answers for row in answer.rows]
    runs = [list(zip(*(row[at:] for at in range(REPEATED_RUN)), strict=False)) for row in rows]
    return sum(len(own) - len(set(own)) for own in runs) / max(1, sum(map(len, rows)))


def sections(answers: Mapping[tuple[str, str], Sequence[Answers]]) -> list[Section]:
    """`answers` are by task and engine."""
    rounds: list[Row] = []
    sources: list[Row] = []
    engines: defaultdict[str, DraftStats] = defaultdict(DraftStats)
    for (task, engine), own in answers.items():
        if not (record := pooled(own)).rounds:
            continue
        engines[engine] += record
        seconds = sum(answer.seconds for answer in own)
        rounds.append(
            {
                "task": task,
                "engine": engine,
                "acceptance_length": record.tokens / record.rounds,
                "drafting_share": record.draft_seconds / seconds,
                "verifying_share": record.verify_seconds / seconds,
                "repetition": repetition(own),
            }
        )
        sources += [{"task": task, "engine": engine} | row for row in _by_source(record)]
    contexts = [
        {"engine": engine, "context_up_to": length, "rounds": count}
        | {"acceptance_length": record.tokens_at[length] / count}
        for engine, record in engines.items()
        for length, count in sorted(record.rounds_at.items())
    ]
    return [
        Section("acceptance", "Tokens for each round, pooled, and shares of the time", rounds),
        Section("sources", "Each source's drafts: the share accepted of those verified", sources),
        Section("contexts", "By the length of the context, over all tasks", contexts),
    ]


def _by_source(record: DraftStats) -> list[Row]:
    rows = []
    for source in sorted({source for source, _ in record.verified}):
        accepted = sum(n for (own, _), n in record.accepted.items() if own == source)
        chosen = record.verified[source, 0]
        row: Row = {
            "source": source,
            "share_of_rounds": chosen / record.rounds,
            "acceptance_length": 1 + accepted / chosen,
        }
        for slot in range(SLOTS_SHOWN):
            if verified := record.verified[source, slot]:
                row[f"slot_{slot + 1}"] = record.accepted[source, slot] / verified
        rows.append(row)
    return rows
