"""Packed checkpoints in real servers."""

import pytest
import torch

import accel
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.drafting.networks import overfitted
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, chat_ids, random_ids

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]


def assert_same(model, prompt, reply):
    ids = torch.tensor([prompt + reply["output_ids"]])
    expected = tiny.decoded_logits(model, ids[:, :-1], len(prompt) - 1)[0].log_softmax(1)
    served = [own[0] for own in reply["meta_info"]["output_token_logprobs"]]
    chosen = expected.gather(1, ids[0, len(prompt) :, None])[:, 0]
    assert chosen.tolist() == pytest.approx(served, abs=2e-3)
    assert (expected.amax(1) - chosen).max() < 2e-3


def test_stock_launcher_serves_a_shortlist_on_rrq_with_a_drafter(llama, tmp_path):
    bundle = accel.compress(llama, tmp_path / "bundle", head="archead", weights="rrq")
    model, prompt = accel.load(bundle, weight_bits=6), chat_ids()[0]
    overfitted(tmp_path / "drafter", Checkpoint.find(bundle), model, [prompt], 19)
    flags = f"--accel-weight-bits 6 --accel-draft {tmp_path / 'drafter'} --accel-pool-gb 0.01"
    flags, admin = f"{flags} --admin-api-key test", {"Authorization": "Bearer test"}
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running((*servers.LAUNCH_SERVER, bundle), flags, tmp_path, env) as server:
        reply = server.generate(prompt, 19, LOGPROBS, custom_params={"alone": True})
        assert_same(model, prompt, reply)
        assert reply["meta_info"]["spec_verify_ct"] < 18
        assert "operator by operator" not in server.log
        refusal = server.http.post(
            "/update_weights_from_disk", json={"model_path": str(llama)}, headers=admin
        )
        assert "cannot be updated" in refusal.text
        assert server.generate(prompt, 19)["output_ids"] == reply["output_ids"]


def test_two_ranks_share_out_groups_biases_and_packed_lookups(tmp_path):
    """Each rank has a broken group of the MLP, the one KV head, and its own vocabulary."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 32, "hidden_size": 192}
    built = tiny.model(
        "qwen2", use_sliding_window=False, layer_types=None, tie_word_embeddings=True, **sizes
    )
    options = {"head": "archead", "weights": "rrq", "embedding": "packed", "kv": "int2"}
    bundle = accel.compress(tiny.save(built, tmp_path / "base"), tmp_path / "bundle", **options)
    model, prompts = accel.load(bundle), [random_ids(length) for length in (20, 300)]
    flags = "--pool-gb 0.01 -- --tp-size 2"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path) as server:
        for prompt, reply in zip(prompts, server.generate(prompts, 30, LOGPROBS), strict=True):
            assert_agrees(model, accel.load(bundle, kv="exact"), prompt, reply)
