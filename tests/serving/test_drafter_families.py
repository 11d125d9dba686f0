"""Block drafters get the same inputs from SGLang's models as from transformers'."""

import pytest
import torch

import accel
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.drafting.networks import overfitted
from tests.serving import hybrids, launching, servers, test_architectures
from tests.serving.agreement import drafter_rounds, greedy, random_ids
from tests.serving.scripted_plugin import run_ahead

pytestmark = servers.needs_sglang
# The first is in a wrapper, has a scaled embedding, and needs help to capture its layers.
OTHERS = ("gemma3_text", "gemma4", "gemma4_text", "gpt_oss", "qwen3_5", "deepseek_v3")
KINDS = ["gemma3", *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in OTHERS)]
family = test_architectures.family


@pytest.mark.parametrize("kind", KINDS)
def test_features_and_drafts_are_those_of_the_transformers_host(family, tmp_path, kind):
    folder, drafter, flags = tmp_path / "model", tmp_path / "drafter", ""
    if kind == "qwen3_5":
        hybrids.with_vision(folder)
    elif kind == "deepseek_v3":
        hybrids.checkpoint(kind, folder)
    else:
        folder, flags = family(kind), f"--disable-multimodal --tokenizer-path {family('phi3')}"
    plain, prompt = tiny.plain(folder), random_ids(20)
    shape = overfitted(drafter, Checkpoint.find(folder), accel.load(folder), [prompt], 30, steps=40)
    env, saved = servers.with_plugin(tmp_path, "scripted_plugin"), tmp_path / "features.pt"
    flags += f" --draft {drafter} --pool-gb 0.05 --max-running-requests 2"
    with servers.running((*servers.ACCEL_SERVE, folder), flags, tmp_path, env) as server:
        server.generate(prompt, 1, custom_params={"features": str(saved)})
        replies = [server.generate(prompt, 30, custom_params={"alone": True})]
        with run_ahead(server):
            replies.append(server.generate(prompt, 30, custom_params={"alone": True}))

    states = plain(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[index + 1][0] for index in shape.layer_ids], 1)
    assert (torch.load(saved) - expected).norm() < 1e-4 * expected.norm()
    rounds = drafter_rounds(folder, drafter, prompt, 30)
    for reply in replies:
        assert reply["output_ids"] == greedy(plain, prompt, 30)
        assert reply["meta_info"]["spec_verify_ct"] == rounds < 15


def test_the_launcher_refuses_a_model_whose_layers_sglang_cannot_capture(llama, family, tmp_path):
    words = {"llama": llama, "olmo2": family("olmo2"), "smollm3": family("smollm3")}
    words["NEW"] = tmp_path / "learnt"
    refusals = {
        "olmo2 --accel-learn NEW": "Olmo2ForCausalLM does not capture layers for a drafter",
        "smollm3 --accel-learn NEW": "transformers fallback does not capture",
        "llama --accel-learn NEW --model-impl transformers": "transformers fallback does not",
        "llama --accel-draft lookup --accel-draft-requests 0": "draft_requests must be",
    }
    found = launching.outcomes({line: line for line in refusals}, words, tmp_path)
    for line, message in refusals.items():
        assert message in found[line]["error"]
