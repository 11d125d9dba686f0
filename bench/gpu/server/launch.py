"""SGLang's launcher, with what a measurement needs. Its child processes import this module too."""

import os
import runpy
from collections.abc import Mapping
from typing import Any

import wrapt

from bench.gpu.server import stand_ins

# Environment variables.
STAND_INS, WRONG_DRAFTS = "ACCEL_CHECK_STAND_INS", "ACCEL_CHECK_WRONG_DRAFTS"
CONFIDENCE = 0.9


def _spoil(lookup: Any) -> None:
    """Lookup does its usual work, and then confidently drafts a token that never comes."""
    propose = lookup.Lookup.propose

    def propose_wrongly(drafter: Any, requests: Mapping[int, Any]) -> dict[int, Any]:
        propose(drafter, requests)
        return {
            row: lookup.Draft([r.context[-1] ^ 1] * r.limit, [CONFIDENCE] * r.limit)
            for row, r in requests.items()
        }

    lookup.Lookup.propose = propose_wrongly


if os.environ.get(STAND_INS):
    stand_ins.install()
if os.environ.get(WRONG_DRAFTS):
    wrapt.register_post_import_hook(_spoil, "drafters.sources.lookup")
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
