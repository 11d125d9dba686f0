"""The speeds that accel aims for on an H100, at Qwen3-8B's shape. Missing one fails no check."""

from collections.abc import Iterable
from typing import NamedTuple

from bench.core.results import Row
from bench.gpu.stage import Stage


class Target(NamedTuple):
    """accel's speed is at least `factor` times the baseline's, or its time at most that."""

    work: str
    baseline: str
    factor: float
    is_time: bool = False

    def described(self) -> Row:
        goal = f"time at most {self.factor}×" if self.is_time else f"speed at least {self.factor}×"
        return {"target": self.work, "goal": f"{goal} {self.baseline}"}

    def judged(self, stage: Stage, ratio: dict[str, float], doubt: str | None = None) -> Row:
        """`ratio` is a `timing.ratio`. `doubt` says why it cannot decide, if it cannot."""
        is_met = ratio["median"] <= self.factor if self.is_time else ratio["median"] >= self.factor
        doubt = stage.pick(doubt, "a rehearsal")
        verdict = f"not judged: {doubt}" if doubt else "met" if is_met else "missed"
        return self.described() | {"measured": ratio, "verdict": verdict}


_GRAPHS, _KERNEL = "transformers with graphs", "the fastest bfloat16 kernel"
DECODE = Target("Decode, batch 1, 1,000 tokens, exact", _GRAPHS, 0.95)
LONG_DECODE = Target("Decode, batch 8, 32K, INT4", _GRAPHS, 2)
ATTENTION = {
    "int4": Target("Attention, batch 8, 32K, INT4", _KERNEL, 2.5),
    "int2": Target("Attention, batch 8, 32K, INT2", _KERNEL, 3),
}
PREFILL = Target("A prompt of 32K, INT4", "transformers with flash attention", 1.2, is_time=True)
SERVING = Target("Serving 64 requests of 16K, INT4", "stock SGLang in bfloat16", 1.8)
WRONG_DRAFTS = Target("The same with drafts that are always wrong", "no drafts", 0.95)
ALL = (DECODE, LONG_DECODE, *ATTENTION.values(), PREFILL, SERVING, WRONG_DRAFTS)


def summary(rows: Iterable[Row]) -> list[Row]:
    """A row for each target, from all the parts' rows."""
    judged = {row["target"]: row for row in rows if "target" in row}
    return [
        judged.get(target.work, target.described() | {"measured": None, "verdict": "not run"})
        for target in ALL
    ]
