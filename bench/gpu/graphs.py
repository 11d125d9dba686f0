"""Decode steps under CUDA graphs: rejected drafts, and the batches of real SGLang servers."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.core.results import Row
from bench.gpu.parity_pair import COLUMNS, TOLERANCE, ParityPair
from bench.gpu.stage import Stage

# Written by tests/serving/record_batches.py.
RECORDING = Path(__file__).with_name("sglang_batches.jsonl")


def rejections(stage: Stage) -> Iterator[Row]:
    """Verifies 4 tokens and rejects 3, until it crosses pages and the residual window wraps."""
    history, rounds = stage.pick((300, 200), (190, 3))
    request = {"req_pool_indices": [1], "pages": [list(range(COLUMNS, 0, -1))]}
    prompt = {"seq_lens": [history], "extend_prefix_lens": [0], "extend_seq_lens": [history]}
    verify = request | {"forward_mode": "TARGET_VERIFY", "draft_token_num": 4}
    for kv in stage.in_time(stage.pick(["int4", "int2", "int8", "kv4-rl"], ["int2"])):
        pair = ParityPair(stage, kv)
        errors = [pair.error(request | prompt | {"forward_mode": "EXTEND"})]
        errors += [pair.error(verify | {"seq_lens": [history + n]}) for n in range(rounds)]
        yield _row(kv, pair, errors)


def replay(stage: Stage) -> Iterator[Row]:
    formats = stage.pick(["int4", "int2", "kv4-rl"], ["int4"])
    for kv, (server, events) in stage.in_time(itertools.product(formats, recordings().items())):
        pair = ParityPair(stage, kv)
        errors = replayed(pair, events[: stage.pick(None, 6)])
        yield {"recorded_with": server, **_row(kv, pair, errors)}


def recordings() -> dict[str, list[dict[str, Any]]]:
    servers: dict[str, list[dict[str, Any]]] = {}
    for event in map(json.loads, RECORDING.read_text(encoding="utf-8").splitlines()):
        if "server" in event:
            events = servers[event["server"]] = []
        else:
            events.append(event)
    return servers


def replayed(pair: ParityPair, events: list[dict[str, Any]]) -> list[float]:
    """Each forward batch's error."""
    errors = []
    for event in events:
        if "forward_mode" in event:
            errors.append(pair.error(event))
        for pool in pair.pools:
            if "admit" in event:
                pool.admit(*event["admit"])
            elif "save" in event and pool.sinks:
                pool.sinks.save(*event["save"])
    return errors


def _row(kv: str, pair: ParityPair, errors: list[float]) -> Row:
    counts = {"forwards": len(errors), "graphs": len(pair.graphs)}
    return {"kv": kv, **counts, "error": max(errors), "ok": max(errors) < TOLERANCE}
