"""The key scan in a real server, on a tiny random model."""

import pytest

import accel
from tests import tiny
from tests.serving import servers
from tests.serving.agreement import greedy, random_ids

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


def test_it_chooses_the_keys_that_the_transformers_host_does(server, source):
    """One request stays dense, one reaches the start, and one begins past it."""
    prompts, model = [random_ids(n) for n in (40, 270, 700)], accel.load(source, **SCAN)
    expected = [greedy(model, prompt, 70) for prompt in prompts]
    assert expected[2] != greedy(accel.load(source), prompts[2], 70)
    for cached in ([0, 0, 0], [0, 256, 640]):
        replies = server.generate(prompts, 70, custom_params={"script": []})
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        assert [reply["output_ids"] for reply in replies] == expected

    script = [token if index % 9 else 0 for index, token in enumerate(expected[2])]
    for pads in (False, True):
        reply = server.generate(prompts[2], 70, custom_params={"script": script, "pads": pads})
        assert reply["output_ids"] == expected[2]
        assert reply["meta_info"]["spec_verify_ct"] < 30
