"""Starts one case's server, on loopback."""

import os
import re
import subprocess
import sys
import threading
import time
import tomllib
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from accel.errors import AccelError
from accel.sglang import NAME
from accel.utils import loopback
from accel.version import __version__
from bench.gpu.server import launch
from bench.gpu.server.cases import Case
from bench.gpu.server.installs import Install
from bench.gpu.server.packing import ROOT
from bench.gpu.stage import Stage

_COMMON = "--load-format=dummy --grammar-backend=none --enable-metrics --stream-interval=1"
# The default of some 100 graphs would take much of a server's time to capture.
_REAL = (
    "--context-length=20480 --max-running-requests=64 --mem-fraction-static=0.87 "
    "--chunked-prefill-size=8192 --cuda-graph-bs-prefill 64 1024 1280 4096 8192 "
    "--cuda-graph-bs-decode 1 2 4 8 12 16 20 24 28 32 40 48 56 64"
)
_TINY = (
    "--context-length=256 --max-running-requests=2 --max-total-tokens=1024 --sleep-on-idle "
    "--cuda-graph-bs-prefill 64 --cuda-graph-bs-decode 2"
)
_PASSES = re.compile(r'^sglang:cuda_graph_passes_total\{.*mode="(\w+)".*\} (\S+)$', re.MULTILINE)
_WARNING = re.compile(r"(?:AccelWarning|accel: warning): (.*)")


class Server(NamedTuple):
    url: str
    log: Path

    def info(self) -> dict[str, Any]:
        return dict(self._get("server_info").json())

    def graph_share(self, phase: str) -> float:
        """Of the "prefill" or "decode" passes so far, the share that replayed a graph."""
        passes: Counter[str] = Counter()
        for mode, count in _PASSES.findall(self._get("metrics").text):
            passes[mode] += round(float(count))
        replayed = passes[f"{phase}_cuda_graph"]
        return replayed / max(1, replayed + passes[f"{phase}_none"])

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(_WARNING.findall(self.text())))

    def text(self) -> str:
        return self.log.read_text(errors="replace")

    def _get(self, route: str) -> httpx.Response:
        try:
            return httpx.get(
                f"{self.url}/{route}", trust_env=False, timeout=30, follow_redirects=True
            ).raise_for_status()
        except httpx.HTTPError as error:
            raise AccelError(f"no answer from /{route}: {error}") from error


def write_entry_points(folder: Path) -> None:
    """SGLang finds the plugin by these, and the checkout need not be installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    info = folder / f"{project['name'].replace('-', '_')}-{__version__}.dist-info"
    info.mkdir()
    about = f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {__version__}\n"
    (info / "METADATA").write_text(about)
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


@contextmanager
def serving(
    stage: Stage, install: Install, case: Case, folder: Path, deadline: float
) -> Iterator[Server]:
    """`folder` has the model and the entry points. The server is killed at `deadline`."""
    port = loopback.free_port()
    server = Server(f"http://{loopback.LOOPBACK}:{port}", folder / "server.log")
    command = [install.python, "-m", launch.__name__, f"--model-path={folder}", f"--port={port}"]
    command += [f"--nccl-port={loopback.free_port()}", *_flags(stage, install, case)]
    env = _environment(stage, install, case, folder)
    with server.log.open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=folder)
    timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), process.kill)
    timer.start()
    try:
        while "ready to roll" not in server.text():
            if process.poll() is not None:
                raise AccelError("the server did not start")
            time.sleep(0.2)
        yield server
    except AccelError as error:
        sys.stderr.write(text := server.text())
        causes = re.findall(r"^(?:[\w.]*(?:Error|Forbidden)|accel: error): .*", text, re.MULTILINE)
        raise AccelError(": ".join([str(error), *causes[:1]])) from error
    finally:
        timer.cancel()
        # Its children end with it.
        process.kill()
        process.wait()


def _flags(stage: Stage, install: Install, case: Case) -> list[str]:
    flags = [_COMMON, stage.pick(_REAL, _TINY), f"--device={stage.device.type}"]
    flags.append(f"--dtype={str(stage.dtype).removeprefix('torch.')}")
    if stage.device.type == "cuda" and not install.is_full:
        flags += ["--sampling-backend=pytorch", "--attention-backend=triton" * case.has_stock_pool]
    return " ".join([*flags, case.flags]).split()


def _environment(stage: Stage, install: Install, case: Case, folder: Path) -> dict[str, str]:
    paths = (str(ROOT), os.environ.get("PYTHONPATH"), str(folder))
    env = os.environ | loopback.environment(loopback.LOOPBACK)
    env |= {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
        # Stock SGLang's own store would listen on every address.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / uuid.uuid4().hex).as_uri(),
        launch.WRONG_DRAFTS: "1" * case.drafts_wrongly,
    }
    if not install.is_full:
        env["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
        on_cpu = {"SGLANG_PLATFORM": NAME, "TRITON_INTERPRET": "0"}
        env |= on_cpu if stage.device.type == "cpu" else {launch.STAND_INS: "1"}
    return env
