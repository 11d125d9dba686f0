"""The key scan in a real server, on a tiny random model."""

import pytest

import accel
from tests import tiny
from tests.serving import servers
from tests.serving.agreement import (
    LOGPROBS,
    assert_agrees,
    assert_trees_change_nothing,
    greedy,
    random_ids,
)

pytestmark = servers.needs_sglang
SCAN = {"scan": "fathom", "scan_bits": 40, "scan_keys": 128, "scan_from": 300}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 256}
    return tiny.save(tiny.model(**shape), tmp_path_factory.mktemp("scanning"))


@pytest.fixture(scope="module")
def server(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = " ".join(f"--accel-{name.replace('_', '-')} {value}" for name, value in SCAN.items())
    flags += " --accel-draft lookup --max-total-tokens 8192"
    env = servers.with_plugin(folder, "scripted_plugin")
    with servers.running((*servers.LAUNCH_SERVER, source), flags, folder, env) as server:
        yield server


def without_hit(reply):
    """A prefix hit must change nothing: the basis comes from the whole prompt's keys."""
    return reply | {"meta_info": reply["meta_info"] | {"cached_tokens": 0}}


def test_it_chooses_the_keys_that_the_transformers_host_does(server, source):
    """One request stays dense, one reaches the start, and one begins past it.

    Rounding can change the last key chosen, so the hosts are compared by their distance.
    """
    prompts = [random_ids(length) for length in (40, 270, 700)]
    models = accel.load(source, **SCAN), accel.load(source)
    for cached in ([0, 0, 0], [0, 256, 640]):
        replies = server.generate(prompts, 70, LOGPROBS, custom_params={"script": []})
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        assert replies[0]["output_ids"] == greedy(models[1], prompts[0], 70)
        for prompt, reply in zip(prompts[1:], replies[1:], strict=True):
            assert_agrees(*models, prompt, without_hit(reply))

    script = [token if index % 9 else 0 for index, token in enumerate(replies[2]["output_ids"])]
    for pads in (False, True):
        drafts = {"script": script, "pads": pads}
        reply = server.generate(prompts[2], 70, LOGPROBS, custom_params=drafts)
        # A round ends with each token that the script lacks, and with the last.
        misses = sum(map(int.__ne__, script[1:-1], reply["output_ids"][1:-1]))
        assert reply["meta_info"]["spec_verify_ct"] == misses + 1
        assert misses < 30
        assert_agrees(*models, prompts[2], without_hit(reply))
    assert_trees_change_nothing(server, prompts, 70)
