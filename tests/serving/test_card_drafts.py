"""Drafts in real servers on the pretended GPU: a graph for each width, and no waiting."""

import re

import pytest

import accel
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.drafting.networks import overfitted
from tests.serving import card, servers
from tests.serving.agreement import greedy, random_ids

pytestmark = servers.needs_sglang
PROMPT, TOKENS = list(range(30, 42)), 14
# Answers fit the residual window, so they are those of exact pages.
POOLS = ["--kv int4", pytest.param("--attention-backend triton", marks=pytest.mark.exhaustive)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.model("qwen3", head_dim=64, num_attention_heads=2, num_key_value_heads=1)
    return tiny.save(model, tmp_path_factory.mktemp("card"))


@pytest.fixture(scope="module")
def drafter(folder, tmp_path_factory):
    saved = tmp_path_factory.mktemp("drafter") / "drafter"
    overfitted(saved, Checkpoint.find(folder), accel.load(folder), [PROMPT], TOKENS)
    return saved


@pytest.fixture(scope="module", params=POOLS)
def server(folder, drafter, tmp_path_factory, request):
    own = tmp_path_factory.mktemp("drafts")
    flags = f"{request.param} --draft {drafter} --draft-requests 2 --cuda-graph-bs-decode 2 4"
    flags += " --speculative-num-draft-tokens 4 --cuda-graph-bs-prefill 32"
    env = servers.with_plugin(own, "scripted_plugin")
    with card.serving(folder, flags, own, env) as server:
        yield server


def rounds_of(server, folder, prompts, tokens, **custom):
    """Checks the answers and that nothing waits. Returns the replies and the rounds."""
    with server.passes() as passes:
        replies = server.generate(prompts, tokens, custom_params=custom)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["output_ids"] == greedy(tiny.plain(folder), prompt, tokens)
    rounds = [x for x in passes if x.mode == "DECODE"]
    assert rounds
    assert not [name for x in passes if not x.captures for name in x.syncs if " at accel/" in name]
    assert not [name for x in rounds if not x.captures for name in x.syncs]
    assert all(x.replays for x in rounds)
    return replies, rounds


@pytest.mark.parametrize(("drafts", "passes"), [(0, 8), (1, 4), (2, 3), (3, 2)])
def test_each_width_replays_its_own_graph(server, folder, drafts, passes):
    script = greedy(tiny.plain(folder), PROMPT, 9)
    replies, _ = rounds_of(server, folder, [PROMPT], 9, script=script, width=drafts)
    assert replies[0]["meta_info"]["spec_verify_ct"] == passes


def test_the_block_drafter_replays_a_graph_and_is_accepted(server, folder):
    replies, rounds = rounds_of(server, folder, [PROMPT, PROMPT], TOKENS, alone=True)
    assert all(reply["meta_info"]["spec_verify_ct"] <= 5 for reply in replies)
    assert 2 in [len(x.replays) for x in rounds]
    assert "drafting without CUDA graphs" not in server.log


def test_a_batch_over_the_cap_decodes_plainly(server, folder):
    assert re.search(r"the drafter has \d+ bytes for 2 requests\n", server.log)
    # SGLang names the sizes of the widest graphs.
    assert "bs=[2]," in server.log
    _, rounds = rounds_of(server, folder, [random_ids(n) for n in (5, 9, 3)], 5, alone=True)
    assert {len(x.replays) for x in rounds if x.requests == 3} == {1}
