"""The architectures that no other test serves."""

import pytest

import accel
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, random_ids

pytestmark = servers.needs_sglang


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe", "gpt2"])
def test_a_server_agrees_with_the_transformers_host(checkpoint, tmp_path, name):
    bundle = accel.compress(checkpoint(name), tmp_path / "int2", kv="int2", recent=16)
    models, prompt = (accel.load(bundle), accel.load(bundle, kv="exact")), random_ids(300)
    with servers.running((*servers.ACCEL_SERVE, bundle), "--pool-gb 0.01", tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 30, LOGPROBS))
