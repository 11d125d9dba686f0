"""The trainer's process, as `accel.train.online.client` starts it."""

import json
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from accel.train.online.job import Job
from accel.utils import vision_ops
from accel.utils.onednn import limit_kernel_caches


def main(job: str, traffic: str, reports: str) -> None:
    # Ctrl-C is for the server, whose exit closes the pipes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):
        # If memory runs out, the kernel ends this process and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    limit_kernel_caches()
    vision_ops.declare_if_missing()
    from accel.train.online.loop import Training

    with suppress(EOFError, BrokenPipeError):
        Training(Job(**json.loads(job)), Connection(int(traffic)), Connection(int(reports))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
