"""The server's handle on the trainer process. Only its two background threads block on it."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

from accel.errors import first_line
from accel.io.drafter_files import DrafterFiles
from accel.train.online import folder, messages
from accel.train.online.job import Job
from drafters.base import Source
from drafters.online.recording import Transcript

logger = logging.getLogger(__name__)

# A trainer that has been silent for this long is assumed to use no cores.
SILENT_SECONDS = 30
# Progress is logged at most this often, and only if there is news.
PROGRESS_SECONDS = 60


class TrainerClient:
    """The pipes have no name, so no other process can send traffic or ask for a swap.

    Args:
        tables: from `messages.pack_tables`.
        load: loads the folder's drafter as a draft source.
        max_waiting: how many transcripts may wait for the trainer. Further ones are dropped.
    """

    def __init__(
        self, job: Job, tables: bytes, load: Callable[[DrafterFiles], Source], max_waiting: int
    ) -> None:
        self._folder, self._load = Path(job.folder), load
        self._lock = folder.lock(self._folder)
        self.is_alive, self.dropped = True, 0
        self.report, self._reported_at = messages.Report(0, 0, 0), time.monotonic()
        self._logged, self._next_log = "", self._reported_at + PROGRESS_SECONDS
        self._waiting: queue.Queue[Transcript | bytes] = queue.Queue(max_waiting)
        self._waiting.put(tables)
        self._winners: deque[Source] = deque(maxlen=1)

        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        arguments = [json.dumps(asdict(job)), str(their_in), str(their_out)]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "accel.train.online", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=(their_in, their_out),
        )
        os.close(their_in)
        os.close(their_out)
        for work, end in ((self._send, our_out), (self._listen, our_in)):
            threading.Thread(target=work, args=(Connection(end),), daemon=True).start()
        logger.info(
            "accel: learning in %s; the trainer is process %d", job.folder, self.process.pid
        )

    @property
    def busy_threads(self) -> int:
        is_active = self.is_alive and time.monotonic() - self._reported_at < SILENT_SECONDS
        return self.report.threads if is_active else 0

    def offer(self, transcript: Transcript) -> None:
        try:
            self._waiting.put_nowait(transcript)
        except queue.Full:
            self.dropped += 1

    def take_new_drafter(self) -> Source | None:
        return self._winners.pop() if self._winners else None

    def _send(self, pipe: Connection) -> None:
        while True:
            item = self._waiting.get()
            # If the trainer is gone, `_listen` reports it, and queued items are dropped.
            with suppress(OSError):
                pipe.send_bytes(item if isinstance(item, bytes) else messages.pack_transcript(item))
            del item

    def _listen(self, pipe: Connection) -> None:
        while True:
            self._log_progress()
            try:
                if not pipe.poll(max(0, self._next_log - time.monotonic())):
                    continue
                report = messages.Report.unpacked(pipe.recv_bytes())
            except (EOFError, OSError):
                break
            if self.report.progress == messages.STARTING:
                self._next_log = 0
            self.report, self._reported_at = report, time.monotonic()
            if report.info:
                logger.info("accel: %s", report.info)
            if report.warning:
                logger.warning("accel: %s", report.warning)
            if report.has_saved:
                self._fetch()
        self.is_alive, self.report = False, self.report._replace(buffer_bytes=0)
        code = self.process.wait()
        cause = f"was ended by signal {-code}" if code < 0 else f"has ended with status {code}"
        logger.warning("accel: the trainer %s; serving goes on without learning", cause)

    def _log_progress(self) -> None:
        """The server does this, since a trainer that gets no time cannot."""
        if (now := time.monotonic()) < self._next_log:
            return
        self._next_log, line = now + PROGRESS_SECONDS, self.report.progress
        if (silence := now - self._reported_at) >= PROGRESS_SECONDS:
            line += f"; it has been silent for {silence:.0f} s, so it may be short of CPU time"
        if self.dropped:
            line += f"; {self.dropped:,} answers were dropped, since it did not take them in time"
        if line != self._logged:
            self._logged = line
            logger.info("accel: the trainer %s", line)

    def _fetch(self) -> None:
        try:
            self._winners.append(self._load(DrafterFiles.find(self._folder)))
        except Exception as error:  # whatever it is, serving must go on
            logger.warning("accel: cannot load the new drafter: %s", first_line(error))
