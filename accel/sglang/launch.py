"""`accel serve`: replaces this process with SGLang's launcher, passing on our flags."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from accel.config.kv import EXACT
from accel.config.serve import ServeOptions, flag_of
from accel.errors import AccelError
from accel.io import hub
from accel.sglang import ASKED


def serve(source: str, options: ServeOptions, sglang_flags: Sequence[str]) -> NoReturn:
    if importlib.util.find_spec("sglang") is None:
        raise AccelError(
            "SGLang is not installed here; scripts/serve builds an environment that has it"
        )
    if source.startswith("~"):
        source = os.path.expanduser(source)
    # Any option turns the plugin on, but would override a bundle's settings.
    if not options:
        if Path(source, "accel.json").exists() or hub.has_file(source, "accel.json"):
            os.environ[ASKED] = "1"
        else:
            options = {"kv": EXACT}
    # -P keeps the user's own files from shadowing packages; the warning is about this module name.
    python = [sys.executable, "-P", "-W", "ignore:'python -m sglang.launch_server'"]
    # SGLang can choose a parser from the chat template. A flag would override a config file's.
    has_choice = any(flag.startswith(("--tool-call-parser", "--config")) for flag in sglang_flags)
    flags = [
        *([] if has_choice else ["--tool-call-parser=auto"]),
        f"--model-path={source}",
        *(f"{flag_of(k)}={value}" for k, value in options.items()),
        *sglang_flags,
    ]
    os.execv(sys.executable, [*python, "-m", "sglang.launch_server", *flags])
