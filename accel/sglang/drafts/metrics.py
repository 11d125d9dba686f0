"""Adds to SGLang's Prometheus metrics. docs/serving.md lists the names."""

from typing import Any

from sglang.srt.runtime_context import get_serving

from accel.sglang.drafts.drafting import Outcome
from accel.sglang.drafts.learning import Learning

COUNTERS = {
    "rounds": "Verified blocks, one for each request in each pass after the prompt's.",
    "drafted_tokens": "Drafted tokens that were verified.",
    "accepted_tokens": "Drafted tokens that were accepted.",
    "swaps": "New drafters that went live.",
    "learn_steps": "The trainer's steps.",
    "learn_dropped": "Recorded answers that the trainer had no time to take.",
}
# Each gauge has a multiprocess mode, which combines the ranks' values, and a description.
GAUGES = {
    "tokens_per_pass": ("livemax", "Tokens that a request gains from a pass, in recent rounds."),
    "draft_width": ("livemax", "Drafted tokens that a request verifies, in recent rounds."),
    "kv_bytes": ("livesum", "Bytes that the KV pool holds."),
    "learn_buffer_bytes": ("livesum", "Bytes of traffic that the trainer holds."),
    "trainer_up": ("livemax", "Whether the trainer is alive."),
}
RECENT_ROUNDS = 256


class Metrics:
    def __init__(self) -> None:
        # Imported late: SGLang must first set the Prometheus multiprocess folder.
        from prometheus_client import Counter, Gauge

        model, labels = get_serving().served_model_name, ["model_name"]
        self._counters = {
            name: Counter(f"sglang:accel_{name}_total", text, labels).labels(model)
            for name, text in COUNTERS.items()
        }
        self._gauges = {
            name: Gauge(f"sglang:accel_{name}", text, labels, multiprocess_mode=mode).labels(model)
            for name, (mode, text) in GAUGES.items()
        }
        self._totals = dict.fromkeys(COUNTERS, 0)
        self._recent = {"tokens_per_pass": 0.0, "draft_width": 0.0}

    def record_pool(self, pool: Any) -> None:
        size = pool.get_kv_size_bytes()
        self._gauges["kv_bytes"].set(sum(size) if isinstance(size, tuple) else size)

    def record_round(self, outcome: Outcome) -> None:
        rounds, drafted = len(outcome.rows), sum(outcome.drafted)
        tokens = sum(map(len, outcome.written))
        self._add(rounds=rounds, drafted_tokens=drafted, accepted_tokens=tokens - rounds)
        share = min(1, rounds / min(RECENT_ROUNDS, self._totals["rounds"]))
        for name, count in (("tokens_per_pass", tokens), ("draft_width", drafted)):
            self._recent[name] += share * (count / rounds - self._recent[name])
            self._gauges[name].set(self._recent[name])

    def record_learning(self, learning: Learning) -> None:
        trainer = learning.trainer
        self._add(
            swaps=learning.swaps - self._totals["swaps"],
            learn_steps=trainer.report.steps - self._totals["learn_steps"],
            learn_dropped=trainer.dropped - self._totals["learn_dropped"],
        )
        self._gauges["learn_buffer_bytes"].set(trainer.report.buffer_bytes)
        self._gauges["trainer_up"].set(trainer.is_alive)

    def _add(self, **counts: int) -> None:
        for name, count in counts.items():
            if count:
                self._totals[name] += count
                self._counters[name].inc(count)
