"""Real SGLang servers, run from their own environment, on loopback."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import httpx
import psutil
import pytest

from accel.utils.loopback import free_port

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-sglang/bin"
ACCEL_SERVE = (BIN / "accel", "serve")
LAUNCH_SERVER = (BIN / "python", "-m", "sglang.launch_server", "--model-path")
START_SECONDS = 600

needs_sglang = pytest.mark.skipif(
    not (BIN / "accel").exists(), reason="SGLang is not installed: run scripts/setup-sglang"
)


def environment(**more):
    return os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT), **more}


def with_plugin(folder, module, env=None):
    """The environment in which SGLang also loads this module of `tests.serving`."""
    package, env = folder / f"{module}-0.dist-info", env or environment()
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 0\n")
    entry = f"{module} = tests.serving.{module}:register"
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry}\n")
    return env | {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}"}


class Server:
    def __init__(self, process, port, log):
        self.process, self.url, self._log = process, f"http://127.0.0.1:{port}", log
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False, limits=limits)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def failure(self):
        """The end of the log's first traceback. Later ones only report that a process has ended."""
        first = re.search(r"Traceback .*?\n(?! )[^\n]+\n", self.log, re.DOTALL)
        return (first[0][-3000:] if first else "") + "...\n" + self.log[-1000:]

    @property
    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def generate(self, ids, tokens, extra=None, **sampling):
        """One prompt or a list of them. It is greedy unless a temperature is given."""
        response = self.http.post("/generate", json=request(ids, tokens, extra, **sampling))
        assert response.is_success, response.text
        return response.json()

    def load(self):
        return self.http.get("/v1/loads").json()["loads"][0]

    def flush(self):
        """Waits for the last step, which the overlap scheduler runs after it has answered."""
        wait_until(lambda: self.http.post("/flush_cache").is_success, 60)


def request(ids, tokens, extra=None, **sampling):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": ids, "sampling_params": sampling, **(extra or {})}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.2)


@contextlib.contextmanager
def running(command, flags, folder, env=None, forks=True):
    """`command` ends with the model and takes `--port`. `flags` is one string."""
    env = with_plugin(folder, "forking_plugin", env) if forks else env or environment()
    # On a user's CPU a Triton kernel ends the server, so the interpreter must not hide one.
    env = env | {"TRITON_INTERPRET": "1" if env["CUDA_VISIBLE_DEVICES"] else "0"}
    port, log = free_port(), folder / "server.log"
    arguments = [*map(str, command), f"--port={port}", *flags.split()]
    with log.open("w") as file:
        process = psutil.Popen(
            arguments, stdout=file, stderr=subprocess.STDOUT, env=env, cwd=folder
        )
    server = Server(process, port, log)
    try:
        wait_until(
            lambda: "ready to roll" in server.log or process.poll() is not None, START_SECONDS
        )
        assert process.poll() is None, server.failure
        yield server
        assert process.poll() is None, server.failure
    finally:
        for own in server.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                own.kill()
        process.wait()
        server.http.close()
