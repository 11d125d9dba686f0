"""Real servers with `--device cuda`, on the pretended GPU: graphs, padding, and no waiting."""

import pytest
import torch

import accel
from tests import tiny
from tests.serving import card, servers
from tests.serving.agreement import (
    LOGPROBS,
    assert_agrees,
    greedy,
    host_logprobs,
    random_ids,
)

pytestmark = servers.needs_sglang
LAYERS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.model("qwen3", head_dim=64, num_attention_heads=2, num_key_value_heads=1)
    return tiny.save(model, tmp_path_factory.mktemp("card"))


@pytest.fixture(scope="module")
def hosts(folder):
    """The transformers host on the CPU, with the server's pages and with exact ones."""
    return accel.load(folder, kv="int4", recent=16), accel.load(folder, kv="exact")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with card.serving(folder, "--kv int4 --recent 16", tmp_path_factory.mktemp("int4")) as server:
        yield server


def of_mode(passes, mode):
    found = [x for x in passes if x.mode == mode]
    assert found
    return found


def test_padded_batches_replay_graphs_and_never_wait(server, hosts):
    """Three requests fill a graph of four, and their 99 tokens one of 128."""
    prompts = [random_ids(n) for n in (70, 20, 9)]
    with server.passes() as passes:
        replies = server.generate(prompts, 8, LOGPROBS)
    for prompt, reply in zip(prompts[:2], replies, strict=False):
        assert_agrees(*hosts, prompt, reply)
    assert replies[2]["output_ids"] == greedy(hosts[1], prompts[2], 8)
    assert all(len(x.replays) == LAYERS + 1 for x in of_mode(passes, "EXTEND"))
    assert all(len(x.replays) == 1 for x in of_mode(passes, "DECODE"))
    assert not [name for x in passes for name in x.syncs if " at accel/" in name]
    assert not [name for x in of_mode(passes, "DECODE") for name in x.syncs]


def test_a_long_prompt_runs_eagerly_and_its_sequel_in_a_graph(server, hosts):
    first = random_ids(140)
    second = first[:128] + random_ids(21)
    with server.passes() as passes:
        replies = [server.generate(prompt, 6, LOGPROBS) for prompt in (first, second)]
    assert [len(x.replays) for x in of_mode(passes, "EXTEND")] == [0, LAYERS + 1]
    assert replies[1]["meta_info"]["cached_tokens"] == 128
    assert_agrees(*hosts, first, replies[0])
    assert_agrees(*hosts, second, replies[1])


def test_a_scored_prompt_leaves_the_graph_and_says_so(server, hosts):
    ids = random_ids(100)
    with server.passes() as passes:
        reply = server.generate(ids, 0, {"return_logprob": True, "logprob_start_len": 69})
    assert not of_mode(passes, "EXTEND")[0].replays
    assert "scored in steps, without graphs" in server.log
    served = torch.tensor([x[0] for x in reply["meta_info"]["input_token_logprobs"][2:]])
    packed, exact = (
        host_logprobs(host, ids[:69], ids[69:])[2:].gather(1, torch.tensor(ids[71:])[:, None])[:, 0]
        for host in hosts
    )
    assert (served - packed).square().mean() < (exact - packed).square().mean() / 10


@pytest.mark.exhaustive
def test_eviction_scores_the_hidden_states_of_a_replayed_prefill(folder, tmp_path):
    options = {"evict": "kvzap", "kv_budget": 192, "recent": 64, "train_tokens": 2048}
    bundle = accel.compress(folder, tmp_path / "bundle", **options)
    prompt = random_ids(330)
    with card.serving(bundle, "--cuda-graph-bs-prefill 384", tmp_path) as server:
        with server.passes() as passes:
            replayed = server.generate(prompt, 6, LOGPROBS)
        # Together these are too long for the graph.
        with server.passes() as together:
            eager, _ = server.generate([prompt, random_ids(60)], 6, LOGPROBS)
        assert server.load()["num_used_tokens"] == 0
    assert all(x.replays for x in passes) and not of_mode(together, "EXTEND")[0].replays
    models = accel.load(bundle), accel.load(folder, kv="exact")
    for reply in (replayed, eager):
        assert_agrees(*models, prompt, reply)


@pytest.mark.exhaustive
def test_graphs_that_would_hold_attention_fall_back(folder, tmp_path):
    prompt, flags = random_ids(20), "--kv int4 --cuda-graph-backend-prefill full"
    with card.serving(folder, flags, tmp_path) as server, server.passes() as passes:
        assert server.generate(prompt, 3)["output_ids"] == greedy(tiny.plain(folder), prompt, 3)
    assert "prefills run without graphs" in server.log
    assert [len(x.replays) for x in passes] == [0, 1, 1]
