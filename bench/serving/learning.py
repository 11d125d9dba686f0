"""Sends prompts to a server that trains online, and tracks acceptance on held-out ones."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from accel.data.samples import Sample
from accel.errors import AccelError
from accel.train.online.job import CONSENT
from accel.utils.progress import Progress
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.serving.client import Client

POLL_SECONDS = 2.0
_SWAPS, _ROUNDS, _ACCEPTED = (
    f"sglang:accel_{name}_total" for name in ("swaps", "rounds", "accepted_tokens")
)


class Settings(NamedTuple):
    minutes: float
    probes: int
    held_out: int
    concurrency: int
    answer_tokens: int


def learning(
    client: Client, streams: Mapping[str, Sequence[Sample]], settings: Settings, progress: Progress
) -> Section:
    """Runs the streams one after another. The first prompts of each are held out."""
    for name, chats in streams.items():
        if len(chats) <= settings.held_out:
            raise AccelError(f"{name} needs more than the {settings.held_out} held-out prompts")
    if "sglang:accel_trainer_up" not in client.metrics():
        raise AccelError(f"{client.url} needs accel serve --learn DIR -- --enable-metrics")
    held_out = {name: chats[: settings.held_out] for name, chats in streams.items()}
    run = _Run(client, held_out, settings)
    rows = [run.probe(next(iter(streams)))]
    for name, chats in streams.items():
        fresh = itertools.cycle([c for c in chats if c not in held_out[name]] or chats[-1:])
        begun = time.monotonic()
        for index in tracked(range(settings.probes), name, progress):
            run.stream(fresh, begun + 60 * settings.minutes * (index + 1) / settings.probes)
            rows.append(run.probe(name))
    return Section("learning", f"{client.model} while it learns: tokens per pass", rows)


class _Run:
    def __init__(
        self, client: Client, held_out: Mapping[str, Sequence[Sample]], settings: Settings
    ) -> None:
        self._client, self._held_out, self._settings = client, held_out, settings
        self._started, self._first_answers = time.monotonic(), dict[str, str]()
        self._requests = self._compared = self._changed = 0
        self._swaps = client.metrics().get(_SWAPS, 0)
        self._checks = itertools.cycle(itertools.chain(*zip(*held_out.values(), strict=True)))

    def stream(self, chats: Iterator[Sample], until: float) -> None:
        """Sends `chats` until the deadline, and a held-out prompt after each drafter swap."""
        is_over, lock = threading.Event(), threading.Lock()

        def send() -> int:
            sent = 0
            while not is_over.is_set():
                with lock:
                    chat = next(chats)
                self._client.chat(chat, self._settings.answer_tokens)
                sent += 1
            return sent

        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            senders = [pool.submit(send) for _ in range(self._settings.concurrency)]
            try:
                while time.monotonic() < until and not any(s.done() for s in senders):
                    time.sleep(min(POLL_SECONDS, max(0, until - time.monotonic())))
                    if (swaps := self._client.metrics().get(_SWAPS, 0)) != self._swaps:
                        self._swaps = swaps
                        self._ask_held_out(next(self._checks))
            finally:
                is_over.set()
        self._requests += sum(sender.result() for sender in senders)

    def probe(self, stream: str) -> Row:
        """Measures acceptance on the held-out prompts, one at a time and with no other load."""
        row: Row = {"minute": (time.monotonic() - self._started) / 60, "stream": stream}
        after = self._client.metrics()
        row |= {"requests": self._requests, "swaps": int(after.get(_SWAPS, 0))}
        for name, chats in self._held_out.items():
            for chat in chats:
                self._ask_held_out(chat)
            before, after = after, self._client.metrics()
            rounds, accepted = (after[key] - before[key] for key in (_ROUNDS, _ACCEPTED))
            row[f"on {name}"] = 1 + accepted / max(1, rounds)
        return row | {"answers_compared": self._compared, "answers_changed": self._changed}

    def _ask_held_out(self, chat: Sample) -> None:
        answer = self._client.chat(chat, self._settings.answer_tokens, {CONSENT: False})
        self._compared += repr(chat) in self._first_answers
        self._changed += answer != self._first_answers.setdefault(repr(chat), answer)
