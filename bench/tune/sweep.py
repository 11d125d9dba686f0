"""Checks the search's choice against every other mix."""

from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row
from bench.core.tracking import tracked
from bench.tune import trials
from bench.tune.mixes import MARGIN, Mix
from bench.tune.parts import Parts
from bench.tune.search import Search, Winner
from bench.tune.text import Case
from bench.tune.trials import Reader


def sweep(
    parts: Parts, search: Search, case: Case, chosen: Winner, progress: Progress
) -> tuple[Winner, list[Row]]:
    """The fastest mix that is confirmed, and a row for every mix, fastest first."""
    reference = Reader(parts.load(chosen.mix), case)

    def lead_of(mix: Mix) -> dict[str, float]:
        seconds = trials.time_readers({chosen.mix: reference, mix: Reader(parts.load(mix), case)})
        return timing.ratio(seconds[chosen.mix], seconds[mix])

    others = [mix for mix in parts.all_mixes() if mix != chosen.mix]
    leads = {mix: lead_of(mix) for mix in tracked(others, "Sweeping", progress)}
    others.sort(key=lambda mix: -leads[mix]["median"])
    rows: list[Row] = [{"mix": str(mix), "over_the_choice": leads[mix]} for mix in others]

    for mix, row in zip(others, rows, strict=True):
        if leads[mix]["median"] <= MARGIN:
            break
        winner = search.confirm(mix, may_hurry=False)
        row |= {name: search.confirmations[-1][name] for name in ("kl", "verdict")}
        if winner:
            # The best of many noisy timings is partly luck, so time it again.
            row["raced_again"] = lead_of(mix)
            if row["raced_again"]["median"] > MARGIN:
                return winner, rows
    return chosen, rows
