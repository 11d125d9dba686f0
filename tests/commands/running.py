"""Runs the two commands: in this process, which is quick, or in a real one."""

import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

import accel.cli.app
import bench.cli


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def assert_one_line(self, message):
        errors = [line for line in self.err.splitlines() if not line.endswith(" ...")]
        assert self.code != 0
        assert len(errors) == 1, self.err
        assert message in errors[0]


def in_process(capsys, name, *arguments):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("default")
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            {"accel": accel.cli.app, "accel-bench": bench.cli}[name].main()
    return Result(ending.value.code or 0, *capsys.readouterr())


def command(name):
    return Path(sys.executable).with_name(name)


def in_subprocess(*arguments, **keywords):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **keywords)
    return Result(done.returncode, done.stdout, done.stderr)
