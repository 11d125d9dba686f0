"""A bounded load on running servers: waves of requests that are sent at once."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from accel.utils.progress import Progress
from bench.core.results import Row, Section
from bench.core.timing import ratio, spread
from bench.core.tracking import tracked
from bench.serving.client import Completing, Reply

SAMPLE_CHARACTERS = 1000

Wave = list[Reply]


def serving(
    clients: Sequence[Completing],
    text: str,
    concurrencies: Sequence[int],
    prompt_tokens: int,
    new_tokens: int,
    rounds: int,
    shares_prefix: bool,
    progress: Progress,
) -> Section:
    """The servers take turns at the same prompts, and are compared with the first."""
    prompts = _prompts(text, _characters_for(prompt_tokens, clients, text))
    if shares_prefix:
        prefix = next(prompts)
        prompts = (f"{prefix}\n{index}." for index in itertools.count())
        for client in clients:
            client.complete(prefix, 8)
    rows = []
    for concurrency in concurrencies:
        waves: list[list[Wave]] = [[] for _ in clients]
        for index in tracked(range(rounds), f"{concurrency} at once", progress):
            chosen = list(itertools.islice(prompts, concurrency))
            for client, done in list(zip(clients, waves, strict=True))[:: -1 if index % 2 else 1]:
                done.append(_wave(client, chosen, new_tokens))
        for client, done in zip(clients, waves, strict=True):
            row = {"server": client.name, "concurrency": concurrency}
            speeds, first = _decode_speeds(done), _decode_speeds(waves[0])
            rows.append(row | _row(done))
            if len(clients) > 1 and speeds and first:
                rows[-1]["decode_speed_up"] = ratio(speeds, first)
    title = f"Serving {clients[0].model}: {new_tokens} new tokens a request, {rounds} waves"
    return Section("serving", title, rows)


def _prompts(text: str, characters: int) -> Iterator[str]:
    """Each has a random prefix, so that it misses the server's prefix cache."""
    endless = text * (2 + characters // len(text))
    for index in itertools.count():
        start = index * characters % len(text)
        yield f"{secrets.token_hex(3)}\n{endless[start : start + characters]}"


def _characters_for(tokens: int, clients: Sequence[Completing], text: str) -> int:
    """Asks the servers, so that no local tokenizer is needed. This also warms them up."""
    samples = list(itertools.islice(_prompts(text, min(SAMPLE_CHARACTERS, 4 * tokens)), 4))
    waves = [_wave(client, samples, 8) for client in clients]
    return max(1, tokens * sum(map(len, samples)) // sum(r.prompt_tokens for r in waves[0]))


def _wave(client: Completing, prompts: Sequence[str], new_tokens: int) -> Wave:
    pool = ThreadPoolExecutor(len(prompts))
    try:
        return list(pool.map(partial(client.complete, new_tokens=new_tokens), prompts))
    finally:
        pool.shutdown(wait=False)


def _row(waves: Sequence[Wave]) -> Row:
    replies = [reply for wave in waves for reply in wave]
    speeds = _decode_speeds(waves)
    row: Row = {
        "prompt_tokens": round(sum(reply.prompt_tokens for reply in replies) / len(replies)),
        "tokens_per_second": spread([_throughput(wave) for wave in waves]),
        "decode_tokens_per_second": spread(speeds) if speeds else None,
    }
    waits = {
        "first_token": [reply.chunks[0][0] - reply.sent for reply in replies],
        "inter_token": [gap for reply in replies for gap in reply.gaps()],
    }
    for name, seconds in waits.items():
        for label, share in (("median", 0.5), ("p99", 0.99)):
            milliseconds = 1e3 * float(np.quantile(seconds, share)) if seconds else None
            row[f"{name}_ms_{label}"] = milliseconds
    return row


def _throughput(wave: Wave) -> float:
    seconds = max(reply.chunks[-1][0] for reply in wave) - min(reply.sent for reply in wave)
    return sum(reply.chunks[-1][1] for reply in wave) / seconds


def _decode_speeds(waves: Sequence[Wave]) -> list[float] | None:
    """Tokens a second while all of a wave's requests decode. None if any was queued."""
    speeds = []
    for wave in waves:
        start = max(reply.chunks[0][0] for reply in wave)
        end = min(reply.chunks[-1][0] for reply in wave)
        if end <= start:
            return None
        speeds.append(sum(r.tokens_by(end) - r.tokens_by(start) for r in wave) / (end - start))
    return speeds
