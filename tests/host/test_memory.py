"""Peak resident memory, in a process of its own, on a model that is nearly all cache."""

import subprocess
import sys

import pytest

from tests import tiny

TOKENS, LAYERS, HEADS, DIM = 8192, 12, 2, 64
FLOAT32_LAYER = TOKENS * HEADS * DIM * 4 * 2
SCRIPT = f"""
import sys, torch, accel
from pathlib import Path
from tests import tiny

def growth_during(chunks):
    def read(name):
        return 1024 * int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    for chunk in chunks:
        tiny.forward(model, chunk, cache)
    return read("VmHWM") - before

model, ids = accel.load(sys.argv[1], kv="int4", device="cpu"), tiny.ids(1, {TOKENS + 32})
tiny.decoded_logits(model, ids[:, :300], 256)
cache = accel.new_cache(model)
print(growth_during(ids[:, :-31].split(256, 1)), growth_during(ids[:, -31:].split(1, 1)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.slow
def test_neither_prefill_nor_decode_builds_a_float_cache(tmp_path, pytestconfig, monkeypatch):
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": DIM}
    tiny.save(tiny.model(num_hidden_layers=LAYERS, max_position_embeddings=9000, **shape), tmp_path)
    # Otherwise glibc would serve a large temporary from memory that is already resident.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    prefill, decode = map(int, subprocess.check_output(command, cwd=pytestconfig.rootpath).split())
    bfloat16_cache = LAYERS * FLOAT32_LAYER / 2
    assert bfloat16_cache / 4 < prefill < bfloat16_cache / 2
    assert decode < FLOAT32_LAYER / 8
