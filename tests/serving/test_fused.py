"""The CPU's fused layers run only where they compute what SGLang's own do."""

import pytest

from tests import tiny
from tests.serving import servers
from tests.serving.agreement import greedy, random_ids

pytestmark = servers.needs_sglang
SLOWER = "operator by operator, which is slower, for "


def test_a_model_that_differs_only_at_late_positions_keeps_its_own_layers(llama, tmp_path):
    env = servers.with_plugin(tmp_path, "altering_plugin")
    with servers.running((*servers.ACCEL_SERVE, llama), "--pool-gb 0.01", tmp_path, env) as server:
        assert f"{SLOWER}a model whose output differs" in server.log


@pytest.mark.exhaustive
def test_windowed_and_full_layers_are_fused(checkpoint, tmp_path):
    folder, prompt = checkpoint("qwen2"), random_ids(200)
    flags = "--pool-gb 0.01 --disable-hybrid-swa-memory"
    with servers.running((*servers.ACCEL_SERVE, folder), flags, tmp_path) as server:
        assert SLOWER not in server.log
        assert server.generate(prompt, 80)["output_ids"] == greedy(tiny.plain(folder), prompt, 80)
