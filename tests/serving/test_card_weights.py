"""Calibrated weights in real servers on the pretended GPU, where Marlin has a stand-in."""

import pytest
import torch

import accel
from tests import tiny
from tests.packing import stored
from tests.serving import card, marlin, servers
from tests.serving.agreement import LOGPROBS, random_ids

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]
FLAGS = (
    "--kv exact --attention-backend triton --cuda-graph-bs-decode 1 --disable-prefill-cuda-graph"
)
FALLBACK = "packed weights run on accel's Triton kernel"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"hidden_size": 128, "intermediate_size": 256}
    model = tiny.model("qwen2", use_sliding_window=False, layer_types=None, **sizes)
    return tiny.save(model, tmp_path_factory.mktemp("source"))


def served_log(source, folder, gain, **options):
    """Of a server whose answer is that of the stored weights."""
    bundle, prompt = accel.compress(source, folder / "bundle", **options), random_ids(12)
    env = servers.environment() | {marlin.GAIN: str(gain)}
    with card.serving(bundle, FLAGS, folder, env) as server, server.passes() as passes:
        reply = server.generate(prompt, 4, LOGPROBS)
    assert all(x.replays and not x.syncs for x in passes if x.mode == "DECODE")
    ids = torch.tensor([prompt + reply["output_ids"]])
    expected = stored.expanded(source, bundle)(ids).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    served = [own[0] for own in reply["meta_info"]["output_token_logprobs"]]
    assert served == pytest.approx(expected.amax(1).tolist(), abs=0.03)
    return server.log


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int4", "weight_rotation": "hadamard"},
        pytest.param({"weights": "int8"}, marks=pytest.mark.exhaustive),
        pytest.param({"weights": "nvfp4"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_sglangs_kernels_take_the_layers(source, tmp_path, options):
    log = served_log(source, tmp_path, 1, **options)
    assert "8 of 8 packed layers run on SGLang's kernels" in log and FALLBACK not in log


def test_a_kernel_that_disagrees_is_named_and_left_out(source, tmp_path):
    # Calibration may widen the first layer, which is the one that is named.
    log = served_log(source, tmp_path, 1.1, weights="int4", calibration_tokens=0)
    assert f"{FALLBACK}: SGLang's for W4A16 differs from ours by 0.1" in log
