"""Each method's drafter in a real server, on packed pages."""

import pytest

import accel
from tests.serving import servers
from tests.serving.agreement import chat_ids, drafter_rounds, greedy

pytestmark = servers.needs_sglang


@pytest.mark.parametrize("method", ["xpress", "dspine", "dedit", "flashmap"])
def test_a_batch_is_accepted_as_in_the_transformers_host(llama, trained, tmp_path, method):
    drafter, prompts, packed = trained("llama", method=method), chat_ids(), {"kv": "int8"}
    flags = f"--draft {drafter} --kv int8 --recent 16 -- --max-total-tokens 2048"
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running((*servers.ACCEL_SERVE, llama), flags, tmp_path, env) as server:
        replies = server.generate(prompts, 40, custom_params={"alone": True})
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["output_ids"] == greedy(accel.load(llama, recent=16, **packed), prompt, 40)
        rounds = drafter_rounds(llama, drafter, prompt, 40, recent=16, **packed)
        assert reply["meta_info"]["spec_verify_ct"] == pytest.approx(rounds, abs=1)
    assert sum(reply["meta_info"]["spec_verify_ct"] for reply in replies) < 100
