"""Each method's drafter in a real server, on packed pages."""

import functools

import pytest

import accel
from accel.io.checkpoint import Checkpoint
from tests.drafting.networks import overfitted
from tests.serving import servers
from tests.serving.agreement import chat_ids, drafter_rounds, greedy
from tests.serving.scripted_plugin import run_ahead

pytestmark = servers.needs_sglang


@pytest.fixture(scope="module")
def drafter_of(llama, tmp_path_factory):
    """Each learns these very answers. On others, a short run's hits are luck, down to rounding."""
    model = accel.load(llama, kv="int8", recent=16)

    @functools.cache
    def train(method):
        folder = tmp_path_factory.mktemp(method)
        overfitted(folder, Checkpoint.find(llama), model, chat_ids(), 40, steps=40, method=method)
        return folder

    return train


@pytest.fixture(scope="module")
def server(llama, drafter_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    flags = f"--draft {drafter_of('xpress')} --kv int8 --recent 16"
    env = servers.with_plugin(folder, "scripted_plugin")
    command = (*servers.ACCEL_SERVE, llama)
    with servers.running(command, f"{flags} --max-total-tokens 2048", folder, env) as server:
        yield server


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("method", ["xpress", "dspine", "dedit", "flashmap"])
def test_a_batch_is_accepted_as_in_the_transformers_host(
    server, llama, drafter_of, method, runs_ahead
):
    drafter, prompts, packed = drafter_of(method), chat_ids(), {"kv": "int8"}
    server.flush()
    # The first is the one that the server has started with.
    swap = {} if method == "xpress" else {"drafter": str(drafter)}
    with run_ahead(server, runs_ahead):
        replies = server.generate(prompts, 40, custom_params={"alone": True} | swap)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["output_ids"] == greedy(accel.load(llama, recent=16, **packed), prompt, 40)
        rounds = drafter_rounds(llama, drafter, prompt, 40, recent=16, **packed)
        assert reply["meta_info"]["spec_verify_ct"] == pytest.approx(rounds, abs=1)
    assert sum(reply["meta_info"]["spec_verify_ct"] for reply in replies) < 40
