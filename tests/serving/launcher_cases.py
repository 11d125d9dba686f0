"""Runs in SGLang's environment: resolves many command lines, and starts no server."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

from sglang.srt.managers.req import Req
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args


def outcome(flags):
    before = dict(os.environ)
    try:
        with mock.patch.object(sys, "argv", ["launch_server", *flags]):
            arguments = prepare_server_args(flags)
        arguments.resolve_once()
    except SystemExit as error:
        return {"error": str(error)}
    return {
        "settings": json.loads(json.dumps(arguments.resolved_dict(), default=str)),
        "exported": sorted(os.environ.keys() - before.keys()),
        "has plan": "ACCEL_SGLANG_PLAN" in os.environ,
    }


def main(cases):
    load_plugins()
    found = {name: outcome(flags) for name, flags in cases.items()}
    found["platform"] = type(current_platform).__name__
    found["is hooked"] = hasattr(Req._compute_max_prefix_len, "__wrapped__")
    if "asked" not in cases:
        return found
    with mock.patch.object(metadata, "version", return_value="1.0.2"):
        found["another version"] = outcome(cases["asked"])
    del Req._compute_max_prefix_len
    found["a missing target"] = outcome(cases["asked"])
    return found


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
