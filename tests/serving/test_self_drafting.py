"""Models that draft for themselves in real servers, against the transformers host."""

import base64
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel
from tests import tiny
from tests.drafting.scripted import alone
from tests.self_drafting import models
from tests.self_drafting.checks import recorded_drafts
from tests.serving import card, hybrids, launching, servers
from tests.serving.agreement import LOGPROBS, drafter_rounds, greedy, host_logprobs, random_ids
from tests.serving.scripted_plugin import run_ahead
from tests.serving.test_draft_sources import passes_of, serving

pytestmark = servers.needs_sglang
TOKENS = models.ANSWER_TOKENS
SAMPLED = {"temperature": 0.8, "sampling_seed": 5}


def assert_lossless(server, plain):
    """In a batch, with every draft verified and as the controller chooses; and with a seed."""
    prompts = [*models.prompts()[:2], random_ids(70)]
    for custom in ({"alone": True}, {}):
        server.flush()
        replies = server.generate(prompts, 70, custom_params=custom)
        assert [x["output_ids"] for x in replies] == [greedy(plain, p, 70) for p in prompts]
    drafted, undrafted = (
        server.generate(prompts[0], 30, **SAMPLED, custom_params=custom)["output_ids"]
        for custom in ({"alone": True}, {"script": []})
    )
    assert drafted == undrafted


def assert_drafts_as_in_python(server, source, draft, prompt, **options):
    server.flush()
    rounds = passes_of(
        server, accel.load(source, early_exit="none", **options), prompt, TOKENS, "alone"
    )
    assert rounds == drafter_rounds(source, draft, prompt, TOKENS, **options) < TOKENS - 3


@pytest.mark.parametrize("fixture", ["adamtp", "sbd"])
def test_a_trained_drafter(llama, tmp_path, request, fixture):
    draft, flags = request.getfixturevalue(fixture), "--kv int4 --recent 8"
    with serving(llama, f"--draft {draft} {flags} --disable-overlap-schedule", tmp_path) as server:
        assert_drafts_as_in_python(server, llama, draft, models.prompts()[0], kv="int4", recent=8)
        prompts = [*models.prompts()[:2], random_ids(70)]
        answers = []
        for custom in ({"alone": True}, {"script": []}):
            server.flush()
            answers.append(
                [x["output_ids"] for x in server.generate(prompts, 70, custom_params=custom)]
            )
        assert answers[0] == answers[1]
        with run_ahead(server):
            reply = server.generate(models.prompts()[1], 70, custom_params={"alone": True})
        assert reply["output_ids"] == answers[0][1] and reply["meta_info"]["spec_verify_ct"] < 65


def test_unverified_blocks(llama, sbd, tmp_path):
    model, prompt = accel.load(llama, draft=sbd, unverified_blocks=9), random_ids(9)
    with serving(llama, f"--draft {sbd} --unverified-blocks 9", tmp_path) as server:
        reply = server.generate(prompt, 40, LOGPROBS)
        drafted, undrafted = (
            server.generate(prompt, 30, **SAMPLED, custom_params=custom)["output_ids"]
            for custom in ({"alone": True}, {"script": []})
        )
    answer = reply["output_ids"]
    assert answer == greedy(model, prompt, 40) != greedy(tiny.plain(llama), prompt, 40)
    served = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
    expected = host_logprobs(accel.load(llama), prompt, answer)[range(40), answer]
    assert tiny.error(served, expected) < 1e-4
    assert drafted == undrafted


def test_drafts_from_early_exits(deep, routed, tmp_path):
    with serving(routed, "--draft tide", tmp_path) as server:
        assert_drafts_as_in_python(server, routed, "tide", models.prompts()[0])
        assert_lossless(server, tiny.plain(deep))


@pytest.mark.parametrize("flags", ["", "--draft ngram"])
def test_early_exits_and_their_scores(deep, routed, tmp_path, flags):
    model, prompts = accel.load(routed), [random_ids(9), random_ids(70)]
    with serving(routed, flags, tmp_path) as server:
        answers = [reply["output_ids"] for reply in server.generate(prompts, 50)]
        server.flush()
        scored = server.generate(prompts[1], 1, {"return_logprob": True, "logprob_start_len": 0})
    assert answers == [greedy(model, prompt, 50) for prompt in prompts]
    assert answers != [greedy(tiny.plain(deep), prompt, 50) for prompt in prompts]
    served = torch.tensor([entry[0] for entry in scored["meta_info"]["input_token_logprobs"][1:]])
    logits = tiny.forward(model, torch.tensor([prompts[1]]), accel.new_cache(model))[0]
    assert tiny.error(served, logits.log_softmax(1)[range(69), prompts[1][1:]]) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
def test_a_checkpoints_own_head_or_assistant(tmp_path, kind):
    """A random head is seldom right, so its drafts are compared, and not its passes."""
    folder, prompt = tmp_path / "model", random_ids(45)
    source = models.with_assistant(folder) if "gemma" in kind else models.with_head(kind, folder)
    flags = "--draft mtp --pool-gb 0.03 --max-running-requests 4 --disable-overlap-schedule"
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path, env) as server:
        assert_lossless(server, tiny.plain(source))
        for is_ahead in (False, True):
            server.flush()
            with run_ahead(server, is_ahead):
                assert_same_drafts(server, source, prompt, tmp_path / f"{is_ahead}.jsonl", 20)


@pytest.mark.parametrize("name", ["mtp", "tide"])
def test_chunked_prefills_and_retractions(routed, tmp_path, name):
    source = routed if name == "tide" else models.with_head("glm4_moe", tmp_path / "model")
    env = servers.environment(SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL="7")
    env, prompts = (
        servers.with_plugin(tmp_path, "scripted_plugin", env),
        [*map(random_ids, (150, 5, 90))],
    )
    flags = f"--draft {name} --pool-gb 0.03 --chunked-prefill-size 64"
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path, env) as server:
        replies = server.generate(prompts, 60, custom_params={"alone": True})
    plain = accel.load(source, early_exit="none")
    assert [x["output_ids"] for x in replies] == [greedy(plain, p, 60) for p in prompts]
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_a_request_with_an_image_is_drafted_for(tmp_path):
    source, donor = (
        hybrids.with_vision(tmp_path / "m"),
        models.with_head("qwen3_5_text", tmp_path / "d"),
    )
    models.changed(
        source, {k: x for k, x in load_file(donor / "model.safetensors").items() if "mtp" in k}
    )
    colour, ids = (
        [250, 30, 120],
        [hybrids.VISION_START, hybrids.IMAGE, hybrids.VISION_END, *random_ids(20)],
    )
    image = base64.b64encode(b"P6 64 64 255 " + bytes(colour) * 64 * 64).decode()
    env, given = (
        servers.with_plugin(tmp_path, "scripted_plugin"),
        {"image_data": f"data:image/ppm;base64,{image}"},
    )
    flags = "--draft auto --pool-gb 0.03 --max-running-requests 4"
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path, env) as server:
        reply = server.generate(ids, 20, given, custom_params={"free": True})
    ids[1:2] = [hybrids.IMAGE] * 4
    whole = torch.tensor([ids + reply["output_ids"]])
    pixels = (torch.tensor(colour) / 127.5 - 1).repeat_interleave(2 * 16 * 16).expand(16, -1)
    inputs = {
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (whole == hybrids.IMAGE).int(),
    }
    plain = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32")
    logits = plain(whole, pixel_values=pixels, **inputs).logits[0, len(ids) - 1 : -1]
    assert reply["output_ids"] == logits.argmax(1).tolist()


def assert_same_drafts(server, source, prompt, file, tokens):
    server.generate(prompt, tokens, custom_params={"alone": True, "drafts": str(file)})
    served = dict(map(json.loads, file.read_text().splitlines()))
    with recorded_drafts() as found:
        greedy(alone(accel.load(source, draft="mtp")), prompt, tokens)
    pairs = [(own[:2], served.get(length, [])[:2]) for (_, length), own in found.items() if own]
    assert len(pairs) > tokens / 2
    assert all(ours == theirs[: len(ours)] for ours, theirs in pairs), pairs


def test_a_prediction_head_drafts_on_a_gpu(tmp_path):
    source = models.with_head("glm4_moe", tmp_path / "model", num_hidden_layers=1)
    flags = "--kv int4 --draft mtp --speculative-num-draft-tokens 4 --cuda-graph-bs-decode 1"
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with card.serving(source, f"{flags} --cuda-graph-bs-prefill 32", tmp_path, env) as server:
        assert_same_drafts(server, source, random_ids(12), tmp_path / "drafts.jsonl", 7)
        assert "without CUDA graphs" not in server.log


def test_what_the_launcher_refuses(llama, adamtp, sbd, routed, checkpoint, tmp_path):
    words = {"LLAMA": llama, "HEADS": adamtp, "MASKS": sbd, "ROUTED": routed}
    words |= {"OTHER": checkpoint("llama", 1), "NEW": tmp_path / "learnt"}
    refusals = {
        "LLAMA --accel-draft mtp": "the checkpoint has none",
        "LLAMA --accel-draft tide": "tide needs trained routers",
        "OTHER --accel-draft HEADS": "is another model",
        "LLAMA --accel-draft HEADS --accel-learn NEW": "--learn trains a block drafter",
        "LLAMA --accel-draft MASKS --tp-size 2": "does not go with --tp-size",
        "LLAMA --accel-draft ngram --accel-unverified-blocks 0.1": "needs a draft from",
        "ROUTED --tp-size 2": "early_exit='tide' does not go with --tp-size",
        "ROUTED --enable-lora": "tide does not go with LoRA",
    }
    found = launching.outcomes({line: line for line in refusals}, words, tmp_path)
    assert [line for line, reason in refusals.items() if reason not in found[line]["error"]] == []
