"""KV4-RL in `sglang.Engine`, on tiny Llamas."""

import json

import pytest
import torch

import accel
from tests import tiny
from tests.commands.running import in_subprocess
from tests.serving import agreement, servers

pytestmark = servers.needs_sglang
SEEDS = {"first": 0, "second": 1, "third": 2}
PROMPT = list(range(100, 200))


@pytest.fixture(scope="module")
def rollouts(checkpoint, tmp_path_factory):
    output = tmp_path_factory.mktemp("engine") / "rollouts.json"
    folders = {name: str(checkpoint("llama", seed)) for name, seed in SEEDS.items()}
    job = json.dumps(folders | {"prompt": PROMPT, "extra": agreement.LOGPROBS})
    script = (servers.BIN / "python", "-m", "tests.serving.engine_rollouts", job, output)
    result = in_subprocess(*script, env=servers.environment(), timeout=servers.START_SECONDS)
    assert result.code == 0, result.err[-4000:]
    return json.loads(output.read_text())


@pytest.mark.parametrize(
    ("name", "weights", "cached"),
    [
        ("first", "first", 0),
        ("second", "second", 0),
        ("second again", "second", 64),
        ("third, during the update", "third", 0),
        ("third", "third", 0),
    ],
)
def test_logprobs_come_from_the_packed_cache_of_the_current_weights(
    rollouts, checkpoint, name, weights, cached
):
    """Old means would give other codes, and so differ by as much as the format does."""
    folder = checkpoint("llama", SEEDS[weights])
    models = accel.load(folder, kv="kv4-rl", recent=16), accel.load(folder)
    assert rollouts[name]["meta_info"]["cached_tokens"] == cached
    agreement.assert_agrees(*models, PROMPT, rollouts[name])


def test_weights_read_back_in_the_standard_layout(rollouts, checkpoint):
    expected = tiny.plain(checkpoint("llama", 1)).model.layers[1].mlp.up_proj.weight[:2]
    assert torch.equal(torch.tensor(rollouts["read back"]), expected)
