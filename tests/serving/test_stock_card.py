"""SGLang's own algorithms over packed pages with `--device cuda`, on the pretended GPU."""

import pytest

import accel
from tests.serving import card, eagles, servers, stock_checks
from tests.serving.agreement import LOGPROBS, assert_agrees, chat_ids, random_ids

pytestmark = servers.needs_sglang


def assert_drafts_in_graphs(target, flags, prompts, folder, graphs):
    """Three requests fill graphs of four. The target's pass is one of a round's `graphs`."""
    hosts = (accel.load(target, kv="int4", recent=8), accel.load(target))
    with card.serving(target, f"--kv int4 --recent 8 {flags}", folder) as server:
        with server.passes() as passes:
            replies = server.generate(prompts, 12, LOGPROBS)
        assert "Overriding draft attention backend to triton" in server.log
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_agrees(*hosts, prompt, reply)
    assert stock_checks.tokens_per_round(replies) > 1.1
    rounds = [x for x in passes if x.mode == "DECODE"]
    assert min(len(x.replays) for x in rounds) >= graphs
    assert not [name for x in passes for name in x.syncs if " at accel/" in name]


def test_eagle3_drafts_verifies_and_extends_in_graphs(tmp_path):
    target = eagles.llama(tmp_path / "model", num_attention_heads=2, num_key_value_heads=1)
    flags = stock_checks.flags("EAGLE3", eagles.Eagle3(target).save(tmp_path / "eagle3"))
    assert_drafts_in_graphs(target, flags, [random_ids(n) for n in (60, 20, 30)], tmp_path, 3)


@pytest.mark.exhaustive
def test_dflash_drafts_and_verifies_in_graphs(llama, trained, tmp_path):
    flags = stock_checks.flags("DFLASH", trained("llama", **stock_checks.PLAIN_DFLASH))
    prompts = [ids[-40:] for ids in chat_ids()]
    assert_drafts_in_graphs(llama, flags, prompts, tmp_path, 2)
