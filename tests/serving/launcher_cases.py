"""Runs in SGLang's environment: resolves many command lines, and starts no server."""

import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args


def outcome(flags):
    before = dict(os.environ)
    try:
        with mock.patch.object(sys, "argv", ["launch_server", *flags]):
            arguments = prepare_server_args(flags)
        with warnings.catch_warnings(record=True, action="always") as caught:
            arguments.resolve_once()
    except SystemExit as error:
        return {"error": str(error)}
    return {
        "settings": json.loads(json.dumps(arguments.resolved_dict(), default=str)),
        "warnings": " ".join(str(warning.message) for warning in caught),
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
    with mock.patch("accel.sglang.versions.installed_version", return_value="1.0.2"):
        found["another version"] = outcome(cases["asked"])
    del LoRAAdapter._process_weight, PrefillAdder.add_one_req
    found["a missing target of LoRA"] = outcome(cases["adapted"])
    found["a missing guard"] = outcome(cases["asked"])
    del Req._compute_max_prefix_len
    found["a missing target"] = outcome(cases["asked"])
    return found


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
