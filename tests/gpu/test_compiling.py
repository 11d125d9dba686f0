"""What can be known of the compiled kernels without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import needs_triton

pytestmark = [needs_triton, pytest.mark.exhaustive]
ROOT = Path(__file__).parents[2]


def compiled(*arguments):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_every_shipped_configuration_fits_the_chip_without_spills(capability):
    faults = compiled("-m", "tests.gpu.compile_shipped", str(capability))
    assert len(faults) > 50
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_the_loops_are_within_an_h100s_budget_and_a_misfit_is_found():
    program = """
import dataclasses, json
from bench.gpu import compiling, disassembly, shipped
from kvcache.kernels.gpu import tuning
keys = ("4/128/step", "2/128/step", "4/128/block")
configs = {key: tuning.config_for("sm_90", key) for key in keys}
rows = [disassembly.describe(*entry) for entry in configs.items()]
rows.append(disassembly.describe(keys[2], configs[keys[2]], has_drift=True))
greedy = dataclasses.replace(configs["4/128/step"], rows=32, warps=1)
launch = shipped.decode_step(*shipped.parse("4/128/step"), greedy)["attend_in_splits"]
print(json.dumps([*rows, compiling.unfit_reason(launch, 90)]))
"""
    int4, int2, block, drifting, fault = compiled("-c", program)
    assert 0.5 < int4["instructions_per_value"] < 5
    assert 0.5 < int2["instructions_per_value"] < 3
    assert 0.5 < block["instructions_per_value"] < drifting["instructions_per_value"] < 5
    # These take their pages' addresses from memory, as in a CUDA graph.
    for row in (int4, int2, block, drifting):
        assert "LDGSTS.E.BYPASS.128" in row["loads"] and row["tensor_cores"]
        assert not row["spilled_bytes"]
    assert "spills" in fault
