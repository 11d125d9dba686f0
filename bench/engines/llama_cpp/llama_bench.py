"""Any build's `llama-bench`, such as ik_llama.cpp's. Each timing starts it anew."""

import json
import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from accel.errors import AccelError, explained
from bench.core.timing import Timed
from bench.engines.llama_cpp.settings import Setting

HELP_SECONDS = 30


class LlamaBench:
    """Times as `Library` does, but on its own random tokens. Its help tells which flags it has."""

    def __init__(self, given: str, name: str = "llama-bench") -> None:
        self.name, self._given, path = name, given, os.path.expanduser(given)
        if not (program := shutil.which(path)):
            fault = "is not a program" if os.path.exists(path) else "does not exist"
            raise AccelError(f"--llama-bench {given} {fault}")
        self._program = program
        shown = self._run("--help", timeout=HELP_SECONDS)
        self._flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.stdout + shown.stderr))
        if shown.returncode and not self._flags:
            raise AccelError(f"--llama-bench {given} does not start: {_reason(shown)}")
        if not self._flags >= {"--n-prompt", "--n-gen"}:
            raise AccelError(f"--llama-bench {given} is no llama-bench: its help lacks --n-prompt")
        if not self._flags & {"--n-depth", "-gp"}:
            raise AccelError(f"--llama-bench {given} is too old to time decoding after a prompt")

    @classmethod
    def each_of(cls, paths: Sequence[str]) -> list["LlamaBench"]:
        """Each is named by the first part of its path that not all the others have."""
        paths = list(dict.fromkeys(paths))
        if len(paths) < 2:
            return [cls(path) for path in paths]
        places = [os.path.abspath(path) for path in paths]
        names = [os.path.relpath(x, os.path.commonpath(places)).split(os.sep)[0] for x in places]
        names = names if len(set(names)) == len(names) else paths
        return [cls(path, f"llama-bench {name}") for path, name in zip(paths, names, strict=True)]

    def decoding(
        self, path: Path, setting: Setting, ids: Sequence[int], tokens: int, rounds: int
    ) -> Timed:
        if "--n-depth" in self._flags:
            test = ["-p", 0, "-n", tokens, "-d", len(ids)]
        else:
            test = ["-p", 0, "-n", 0, "-gp", f"{len(ids)},{tokens}"]
        return Timed(partial(self._seconds, path, setting, test), {})

    def prefill(self, path: Path, setting: Setting, ids: Sequence[int]) -> Timed:
        return Timed(partial(self._seconds, path, setting, ["-p", len(ids), "-n", 0]), {})

    def _seconds(self, path: Path, setting: Setting, test: list[object]) -> float:
        flags = {"-m": path, "-t": torch.get_num_threads(), "-ngl": 0, "-r": 1, "-o": "json"}
        flags |= {"-ctk": setting.cache, "-ctv": setting.cache, "-fa": int(setting.flash)}
        flags |= {"-ub": setting.batch}
        flags |= dict.fromkeys(self._flags & {"-rtr", "--repack"}, int(setting.repacks))
        done = self._run(*test, *(word for pair in flags.items() for word in pair))
        if done.returncode:
            raise AccelError(f"--llama-bench {self._given} failed on {path.name}: {_reason(done)}")
        try:
            # Some builds print notes of their own around and inside the list.
            [[nanoseconds]] = map(
                json.loads, re.findall(r'"samples_ns": *(\[[^]]*\])', done.stdout)
            )
            if 0 < nanoseconds < math.inf:
                return float(nanoseconds) / 1e9
        except (ValueError, TypeError):
            pass
        raise AccelError(
            f"--llama-bench {self._given} did not print one time as JSON, but {done.stdout[:60]!r}"
        )

    def _run(self, *words: object, timeout: int | None = None) -> subprocess.CompletedProcess[str]:
        with explained(
            f"cannot run --llama-bench {self._given}", OSError, subprocess.TimeoutExpired
        ):
            return subprocess.run(
                [self._program, *map(str, words)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=timeout,
            )


def _reason(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines()
    causes = [line for line in lines if re.search("error|fail", line, re.IGNORECASE)] or lines
    return causes[-1].strip() if causes else f"it ended with {done.returncode}"
