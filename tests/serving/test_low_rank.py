"""Low-rank weights in real servers."""

import pytest
import torch

from tests.packing import factored
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, random_ids

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]


@pytest.mark.parametrize(
    ("weights", "ranks"),
    [
        ("int3", 2),
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in [("int4", 1), (None, 2)]),
    ],
)
def test_a_server_computes_what_the_files_say(tmp_path, weights, ranks):
    """Two ranks each have a broken group of the MLP, the one KV head and some of the biases."""
    source = factored.source(tmp_path / "source", "qwen2", tie_word_embeddings=True)
    bundle = factored.compress(source, tmp_path / "bundle", low_rank=0.65, weights=weights)
    entries = factored.entries(bundle)
    assert all(
        any("right" in x for k, x in entries.items() if name in k) for name in ("k_", "down")
    )
    flags = "--activation-bits 16 " * bool(weights) + f"--pool-gb 0.01 -- --tp-size {ranks}"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path) as server:
        reply = server.generate(prompt := random_ids(20), 20, LOGPROBS)
        assert ranks > 1 or "operator by operator" not in server.log
    logits = factored.expanded(source, bundle)(torch.tensor([prompt + reply["output_ids"]])).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(1).amax(1)
    served = [own[0] for own in reply["meta_info"]["output_token_logprobs"]]
    assert served == pytest.approx(expected.tolist(), abs=2e-3)
