"""Throughput and latency of one server after another, under the same load."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accel.errors import AccelError
from accel.utils.progress import silent
from bench.core import timing
from bench.core.results import Row
from bench.gpu import targets
from bench.gpu.server import installs, model, running
from bench.gpu.server.cases import BASELINES, CASES, INT4, WRONG
from bench.gpu.stage import OutOfTimeError, Stage
from bench.serving import load
from bench.serving.client import Client

# An estimate for a server on an H100 once Triton's cache is warm, until one has been timed.
CASE_SECONDS = 150
# For unpacking before the clock starts, and for ending a server.
MARGIN_SECONDS = 15
MAX_WRONGLY_ACCEPTED = 0.01


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int
    rounds: int = 1


# The first one is not reported: it compiles what a long prompt needs. The last has the targets.
LOADS = (Load(2, 16384, 8), Load(1, 1000, 128, 3), Load(16, 1000, 128), Load(64, 16384, 1024))
TINY_LOADS = (Load(1, 20, 2), Load(2, 30, 16))


def compare(stage: Stage, names: Sequence[str]) -> Iterator[Row]:
    """Runs these cases, or else all that `stage.earlier` has no rows of."""
    install = (None if stage.is_rehearsal else installs.full()) or installs.without_kernels()
    if install is None:
        raise AccelError("there is no SGLang: pack it with --part server where pip has an index")
    rows = list(stage.earlier)
    done = {row["case"] for row in rows}
    possible = (name for name, case in CASES.items() if install.is_full >= case.needs_kernels)
    names = names or [name for name in possible if name not in done]
    yield from judged(stage, rows)

    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        words = model.write(stage, folder := Path(scratch))
        running.write_entry_points(folder)
        for name in names:
            started = time.monotonic()
            usual = min(statistics.median_low(seconds), CASE_SECONDS) if seconds else 0
            if started + usual > stage.deadline - MARGIN_SECONDS:
                raise OutOfTimeError
            try:
                new = list(_measure(stage, install, name, folder, words))
            except AccelError as error:
                # The first case has had all the time that there is, and may have hung.
                is_late = time.monotonic() >= stage.deadline - MARGIN_SECONDS
                if is_late and seconds:
                    raise OutOfTimeError from error
                new = [
                    {"case": name, "error": "out of time" if is_late else str(error), "ok": False}
                ]
            before, rows = judged(stage, rows), rows + new
            yield from (*new, *(row for row in judged(stage, rows) if row not in before))
            seconds.append(time.monotonic() - started)


def judged(stage: Stage, rows: Sequence[Row]) -> list[Row]:
    """The targets that these rows decide."""
    # The largest load comes last, and then the row that describes the server.
    last = {row["case"]: timed | row for timed, row in itertools.pairwise(rows) if row.get("ok")}
    if INT4 not in last:
        return []
    found, ours = [], last[INT4]
    if baselines := [last[name] for name in BASELINES if name in last]:
        best = max(baselines, key=lambda row: row["tokens_per_second"]["median"])
        row = targets.SERVING.judged(stage, _ratio(ours, best, "tokens_per_second"))
        found.append(row | {"baseline": f"{best['attention']} attention, {best['kernels']}"})
    if wrong := last.get(WRONG):
        # Prefills take as long with drafts as without, and would hide what drafts cost.
        speed = "decode_tokens_per_second"
        speed = speed if ours[speed] and wrong[speed] else "tokens_per_second"
        row = targets.WRONG_DRAFTS.judged(stage, _ratio(wrong, ours, speed))
        found.append(row | {"baseline": f"{INT4}, by {speed.replace('_', ' ')}"})
    return found


def _ratio(row: Row, baseline: Row, column: str) -> dict[str, float]:
    return timing.ratio([row[column]["median"]], [baseline[column]["median"]])


def _measure(
    stage: Stage, install: installs.Install, name: str, folder: Path, words: list[str]
) -> Iterator[Row]:
    case, deadline = CASES[name], stage.deadline - MARGIN_SECONDS
    if case.needs_kernels and not install.is_full:
        raise AccelError("it needs a full install of SGLang")
    kernels = "SGLang's own kernels" if install.is_full else "stand-in kernels"
    with running.serving(stage, install, case, folder, deadline) as server:
        client, info = Client(server.url, None, None, timeout=3600), server.info()
        warm_up, *loads = stage.pick(LOADS, TINY_LOADS)
        _apply(client, warm_up, words)
        measured = [_apply(client, own, words) for own in loads]
        about = {
            "attention": info["attention_backend"],
            "kernels": kernels if stage.device.type == "cuda" else "CPU fallbacks",
            "pool_tokens": info["max_total_num_tokens"],
            "prefills_in_graphs": server.graph_share("prefill"),
            "steps_in_graphs": server.graph_share("decode"),
        }
        metrics, warnings = client.metrics(), server.warnings()
    drafted, accepted = (metrics[f"sglang:accel_{x}_tokens_total"] for x in ("drafted", "accepted"))
    if drafted:
        about["drafts_accepted"] = accepted / drafted
    is_right = stage.device.type == "cpu" or about["steps_in_graphs"] > 0
    if case.drafts_wrongly:
        is_right &= accepted < MAX_WRONGLY_ACCEPTED * drafted
    yield from ({"case": name, "warning": warning} for warning in warnings)
    yield from ({"case": name} | row for row in measured)
    yield {"case": name} | about | {"ok": is_right}


def _apply(client: Client, own: Load, words: list[str]) -> Row:
    # A little more than the prompts take, so that none starts as an earlier one does.
    text = model.text_of(words, (own.requests * own.rounds + 1) * own.prompt_tokens + 1)
    sizes = (own.prompt_tokens, own.new_tokens, own.rounds)
    (row,) = load.serving([client], text, [own.requests], *sizes, False, silent).rows
    return {key: value for key, value in row.items() if key != "server"}
