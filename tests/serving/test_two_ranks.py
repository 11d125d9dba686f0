"""Tensor parallelism with a calibrated bundle and drafts, on a tiny Qwen2."""

import re

import pytest

import accel
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.drafting.networks import overfitted
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, chat_ids, drafter_rounds, random_ids

pytestmark = servers.needs_sglang
# It fits the residual window. A longer one would be read from INT2 pages for the drafter's examples
# and exactly by the server, and the drafter would learn another answer.
SHORT_PROMPT = chat_ids()[0][:16]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "hidden_size": 256}
    model = tiny.model("qwen2", use_sliding_window=False, layer_types=None, **heads)
    return accel.compress(tiny.save(model, folder / "base"), folder / "int2", kv="int2", recent=16)


@pytest.fixture(scope="module")
def models(bundle):
    return accel.load(bundle), accel.load(bundle, kv="exact")


@pytest.fixture(scope="module")
def drafter(bundle, models):
    target = Checkpoint.find(bundle.parent / "base")
    overfitted(bundle.parent / "drafter", target, models[0], [SHORT_PROMPT], 19)
    return bundle.parent / "drafter"


@pytest.fixture(scope="module")
def server(bundle, drafter):
    command, folder = (*servers.ACCEL_SERVE, bundle), bundle.parent
    flags, env = (
        f"--draft {drafter} --pool-gb 0.002 -- --tp-size 2",
        servers.with_plugin(folder, "scripted_plugin"),
    )
    with servers.running(command, flags, folder, env) as server:
        yield server


def test_each_rank_uses_its_own_heads_transforms(server, models):
    prompts = [random_ids(length) for length in (20, 100, 300)]
    for cached in ([0, 0, 0], [0, 64, 256]):
        replies = server.generate(prompts, 80, LOGPROBS)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_agrees(*models, prompt, reply)


@pytest.mark.parametrize(("width", "pads"), [(4, False), (31, False), (4, True)])
def test_k12_refused_drafts_leave_no_trace_in_packed_pages(server, models, width, pads):
    """The answer crosses two page ends, and goes round the residual window."""
    prompt = random_ids(300)
    server.flush()
    steps = server.generate(prompt, 120, custom_params={"script": []})["output_ids"]
    server.flush()
    script = [token if index % 2 else (token + 1) % 256 for index, token in enumerate(steps)]
    drafts = {"script": script, "width": width, "pads": pads}
    reply = server.generate(prompt, 120, LOGPROBS, custom_params=drafts)
    assert reply["meta_info"]["spec_verify_ct"] < 100
    assert_agrees(*models, prompt, reply)


def test_residuals_take_their_share_of_the_bytes_that_were_asked_for(server):
    lines = re.findall(r"pool of (\d+) bytes for (\d+) tokens.* take ([\d.]+)%", server.log)
    assert len(lines) == 2
    ((held, tokens, share),) = set(lines)
    assert 1.98e6 < int(held) <= 2e6
    assert 10 < float(share) <= 15
    assert server.load()["max_total_num_tokens"] == int(tokens)
    assert "operator by operator, which is slower, for tensor parallelism" in server.log


def test_every_socket_is_on_loopback(server):
    sockets = [socket for process in server.processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("pads", [False, True])
def test_the_drafter_gets_the_whole_head_from_both_ranks(server, bundle, drafter, pads):
    reply = server.generate(SHORT_PROMPT, 19, custom_params={"alone": True, "pads": pads})
    rounds = drafter_rounds(bundle, drafter, SHORT_PROMPT, 19)
    assert reply["meta_info"]["spec_verify_ct"] == rounds < 15


def test_ranks_share_one_kv_head_and_an_mlp_that_does_not_divide(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 32, "hidden_size": 192}
    base = tiny.save(tiny.model("llama", intermediate_size=101, **sizes), tmp_path / "base")
    bundle = accel.compress(base, tmp_path / "int2", kv="int2", recent=16)
    models, prompt = (accel.load(bundle), accel.load(bundle, kv="exact")), random_ids(300)
    flags = "--pool-gb 0.01 --tp 2"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 30, LOGPROBS))
