"""Screens each choice on short text, times the best mixes, and confirms the winner."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from accel.config.kv import EXACT
from accel.config.schema import NONE
from accel.errors import AccelError
from accel.utils.progress import Progress
from accel.utils.units import size
from bench.core import timing
from bench.core.log_probs import mean_kl
from bench.core.results import Row
from bench.core.tracking import tracked
from bench.tune import trials
from bench.tune.mixes import FORMATS, KEEPS, KVZAP, MARGIN, PLAIN, Mix, expected_kl, finalists
from bench.tune.parts import Parts
from bench.tune.text import Case, Text
from bench.tune.trials import Reader, Score

# A mix may lose one in this many of the needles that the plain model finds.
NEEDLES_PER_LOSS = 8
MIN_PASSAGES = 2
# Screening may take this share of the remaining time.
SCREENING_SHARE = 0.4


class Limits(NamedTuple):
    """`memory` is for the weights and one sequence's cache. `deadline` is on `time.monotonic`."""

    kl: float
    memory: float
    deadline: float


class Winner(NamedTuple):
    mix: Mix
    nbytes: int


class Search:
    """`screening`, `comparisons` and `confirmations` have a row for each measurement."""

    def __init__(
        self,
        parts: Parts,
        text: Text,
        limits: Limits,
        progress: Progress,
        note: Callable[[str], None],
    ) -> None:
        self._parts, self._text, self._limits = parts, text, limits
        self._progress, self._note = progress, note
        started, self._plain = time.monotonic(), parts.load(PLAIN)
        # A GPU reads a prompt in less time than a mix takes to load.
        self._loading_seconds = (time.monotonic() - started) * (parts.device.type == "cuda")
        self._kl = {PLAIN: 0.0, Mix(scans=True): 0.0}
        self._weight_bytes = {PLAIN: trials.weight_bytes(self._plain)}
        self._expected: list[Score] = []
        self._held_out: list[Score] = []
        self._reading_seconds = 0.0
        self.screening: list[Row] = []
        self.comparisons: list[Row] = []
        self.confirmations: list[Row] = []

    def run(self, policy: str | None) -> Winner:
        """Eviction is tried with the user's `policy`, or else if nothing fits without it."""
        self._read_short_text()
        weights = [mix for ladder in self._parts.weights for mix in self._screen(ladder)]
        formats = [EXACT, *(mix.kv for mix in self._screen([Mix(kv=kv) for kv in FORMATS]))]
        weights.sort(key=self._kl.__getitem__)
        faster = self._climb(weights, Reader(self._plain, self._text.short[0]), self._text.short[0])
        weights = list(dict.fromkeys([*faster[::-1], PLAIN, *weights]))

        attentions = [Mix(scans=True)] * self._parts.scan_pays(EXACT)
        mixes = finalists(weights, formats, attentions, self._is_allowed)
        has_room = min(self._weight_bytes[mix] for mix in weights) < self._limits.memory
        can_evict = has_room and None in self._parts.base.model_spec.windows
        must_evict = can_evict and not mixes and not self._is_allowed(PLAIN)
        if policy != NONE and (policy or must_evict):
            if not policy:
                self._note(f"Nothing fits the memory without eviction, so {KVZAP} is trained.")
            self._parts.add_eviction(policy or KVZAP)
            attentions += self._screen([Mix(keep=keep) for keep in KEEPS])
            mixes = finalists(weights, formats, attentions, self._is_allowed)

        for mix in self._compare_at_length(mixes):
            if winner := self.confirm(mix):
                return winner
        if self._is_allowed(PLAIN):
            return Winner(PLAIN, self._bytes(PLAIN))
        raise AccelError(self._why_nothing_fits(weights, formats, attentions))

    def _bytes(self, mix: Mix) -> int:
        return self._weight_bytes[mix.weights] + self._parts.cache_bytes(mix, self._plain.dtype)

    def _is_allowed(self, mix: Mix) -> bool:
        return (
            (not mix.scans or self._parts.scan_pays(mix.kv))
            and expected_kl(mix, self._kl) <= self._limits.kl
            and self._bytes(mix) <= self._limits.memory
        )

    def _seconds_left(self) -> float:
        return self._limits.deadline - time.monotonic()

    def _read_short_text(self) -> None:
        choices = len(FORMATS) + sum(map(len, self._parts.weights))
        allowed, started = SCREENING_SHARE * self._seconds_left() / choices, time.monotonic()
        for case in self._text.short:
            self._expected.append(Reader(self._plain, case).score())
            count, spent = len(self._expected), time.monotonic() - started
            if MIN_PASSAGES <= count < len(self._text.short) and spent > allowed:
                self._note(f"Time is short, so each choice is screened on {count} passages.")
                break

    def _screen(self, ladder: Sequence[Mix]) -> list[Mix]:
        """The mixes before the first that exceeds the KL limit; later ones only lose more."""
        for done, mix in enumerate(ladder):
            model = self._parts.load(mix)
            self._kl[mix] = statistics.mean(
                mean_kl(expected.log_probs, Reader(model, case).score().log_probs)
                for case, expected in zip(self._text.short, self._expected, strict=False)
            )
            self._weight_bytes[mix] = trials.weight_bytes(model)
            row = {"choice": str(mix), "kl": self._kl[mix], "total_bytes": self._bytes(mix)}
            self.screening.append(row)
            self._progress(f"Screening from {ladder[0]} on", done + 1, len(ladder))
            if self._kl[mix] > self._limits.kl:
                return list(ladder[:done])
        return list(ladder)

    def _compare_at_length(self, mixes: Sequence[Mix]) -> list[Mix]:
        """Times `mixes` at the full context. Returns the ones to confirm, best first."""
        if not mixes:
            return []
        plain = Reader(self._plain, self._text.long)
        self._reading_seconds = plain.prompt_seconds + self._loading_seconds
        mixes = sorted(mixes, key=lambda mix: (expected_kl(mix, self._kl), -self._bytes(mix)))
        # Confirming prefills each held-out passage twice. A comparison costs about one prefill.
        readings = self._seconds_left() / self._reading_seconds - 2 * len(self._text.held_out)
        if (count := max(2, int(readings / 2))) < len(mixes):
            self._note(f"Time is short, so {count} of {len(mixes)} mixes are raced.")
            # Keep the mix with the least loss as a fallback.
            mixes = [mixes[0], *mixes[1 - count :]]
        if self._is_allowed(PLAIN):
            return self._climb(mixes, plain, self._text.long)[::-1]
        leaders = self._climb(mixes, plain, self._text.long, must_beat_plain=False)
        # The memory estimate is a lower bound, so keep smaller mixes in case no leader fits.
        least = min(map(self._bytes, leaders))
        return leaders[::-1] + [mix for mix in mixes if self._bytes(mix) < least]

    def _climb(
        self, mixes: Sequence[Mix], plain: Reader, case: Case, must_beat_plain: bool = True
    ) -> list[Mix]:
        """Times `mixes`, ordered by loss, and returns those faster than all earlier ones.

        Each is compared with the plain model and the leader only, so at most three are in memory.
        """
        leaders: list[Mix] = []
        readers, tokens = {PLAIN: plain}, len(case.passage.ids)
        for mix in tracked(mixes, f"Timing at {tokens:,} tokens", self._progress):
            readers[mix] = Reader(self._parts.load(mix), case)
            seconds, rival = trials.time_readers(readers), leaders[-1] if leaders else PLAIN
            lead = timing.ratio(seconds[rival], seconds[mix])
            row = {"mix": str(mix), "context": tokens, "expected_kl": expected_kl(mix, self._kl)}
            row |= _speeds(seconds, mix) | {"leader": str(rival), "over_leader": lead}
            self.comparisons.append(row)
            if lead["median"] > MARGIN or not (leaders or must_beat_plain):
                leaders.append(mix)
            readers = {kept: readers[kept] for kept in (PLAIN, *leaders[-1:])}
        return leaders

    def confirm(self, mix: Mix, may_hurry: bool = True) -> Winner | None:
        """Checks `mix` against the limits at the full context, on held-out text."""
        model, cases, scores = self._parts.load(mix), self._text.held_out, list[Score]()
        seconds: dict[Mix, list[float]] = {}
        for index, case in enumerate(cases):
            is_late = may_hurry and self._seconds_left() < 3 * self._reading_seconds
            if is_late and index >= MIN_PASSAGES:
                self._note(f"Time is short, so {mix} is confirmed on {index} passages.")
                break
            readers = {mix: Reader(model, case)}
            if index == len(self._held_out):
                readers[PLAIN] = Reader(self._plain, case)
                self._held_out.append(readers[PLAIN].score())
            scores.append(readers[mix].score())
            if not index:
                if PLAIN not in readers:
                    readers[PLAIN] = Reader(self._plain, case)
                seconds = trials.time_readers(readers)
            self._progress(f"Confirming {mix}", index + 1, len(cases))

        pairs = list(zip(self._held_out, scores, strict=False))
        kl = statistics.mean(mean_kl(plain.log_probs, score.log_probs) for plain, score in pairs)
        wanted = sum(sum(plain.recalled) for plain, _ in pairs)
        found = sum(sum(score.recalled) for score in scores)
        nbytes, speeds = max(score.nbytes for score in scores), _speeds(seconds, mix)
        faults = {
            "over the KL": kl > self._limits.kl,
            "loses needles": wanted - found > wanted // NEEDLES_PER_LOSS,
            "over the memory": nbytes > self._limits.memory,
            "not faster": speeds["over_plain"]["median"] <= 1 and self._is_allowed(PLAIN),
        }
        problems = ", ".join(fault for fault, holds in faults.items() if holds)
        row = {"mix": str(mix), "passages": len(pairs), "kl": kl, "needles": found}
        row |= {"plain_needles": wanted, "total_bytes": nbytes}
        self.confirmations.append(row | speeds | {"verdict": problems or "confirmed"})
        return None if problems else Winner(mix, nbytes)

    def _why_nothing_fits(
        self, weights: Sequence[Mix], formats: Sequence[str], attentions: Sequence[Mix]
    ) -> str:
        if self.confirmations:
            last = self.confirmations[-1]
            return (
                f"no mix that fits the memory held up on held-out text; the last, {last['mix']}, "
                f"has a KL of {last['kl']:.2g} and takes {size(last['total_bytes'])}: "
                f"{last['verdict']}"
            )
        by_size = sorted(weights, key=self._weight_bytes.__getitem__)
        limit = self._limits.kl
        mixes = finalists(by_size, formats, attentions, lambda m: expected_kl(m, self._kl) <= limit)
        smallest = min([PLAIN, *mixes], key=self._bytes)
        return (
            f"nothing fits {size(self._limits.memory)} within a KL of {limit:g}; "
            f"the smallest mix within that KL is {smallest}, at "
            f"{size(self._bytes(smallest))}"
        )


def _speeds(seconds: dict[Mix, list[float]], mix: Mix) -> Row:
    return {
        "tokens_per_second": timing.spread([1 / s for s in seconds[mix]]),
        "over_plain": timing.ratio(seconds[PLAIN], seconds[mix]),
    }
