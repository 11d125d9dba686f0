"""Adapters on exact pages and with drafts, against PEFT. The server takes itself for untested."""

import pytest
import torch

import accel
from tests import tiny
from tests.serving import adapters, card, hybrids, releases, servers
from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, random_ids

pytestmark = servers.needs_sglang
SCORED = {"return_logprob": True, "logprob_start_len": 0}
FIRST = "base_model.model.model.layers.0.self_attn."


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    return adapters.save_all(llama, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def models(llama, folders):
    return {name: adapters.plain(llama, folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def server(llama, folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    # A long scored batch then goes through the head in several passes.
    env = servers.environment(SGLANG_ENABLE_LOGPROB_CHUNK="1", SGLANG_LOGPROB_CHUNK_SIZE="64")
    env = releases.as_untested(folder, servers.with_plugin(folder, "scripted_plugin", env))
    flags = f"--draft lookup --pool-gb 0.03 -- --max-device-loras 4 {adapters.flags(folders)}"
    with servers.running((*servers.ACCEL_SERVE, llama), flags, folder, env) as server:
        yield adapters.as_admin(server)


def test_an_untested_release_is_tried_with_a_warning_and_a_self_check(server):
    assert f"is being tried on {releases.VERSION}" in server.log
    passed = (
        f"the self-check passed on SGLang {releases.VERSION}: decoding differs from transformers"
    )
    assert server.log.index(passed) < server.log.index("Application startup complete")


def assert_as_peft(server, models, names, tokens=24):
    """One batch, on one prompt, which each adapter must answer in its own way."""
    prompt = random_ids(70)
    expected = [greedy(models[name], prompt, tokens) for name in names]
    extra = {"lora_path": names, "return_logprob": True}
    replies, firsts = server.generate([prompt] * len(names), tokens, extra), set()
    assert [reply["output_ids"] for reply in replies] == expected
    for name, reply in zip(names, replies, strict=True):
        served = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        own = adapters.scores(models[name], prompt + reply["output_ids"])[-tokens:]
        assert served == pytest.approx(own.tolist(), abs=1e-3)
        firsts.add(round(float(own[0]), 3))
    assert len(firsts) == len(set(names))


def test_several_adapters_and_the_base_model_share_a_batch(server, models):
    assert_as_peft(server, models, [*models, *models])
    assert_as_peft(server, models, [None, None])


@pytest.mark.parametrize("pads", [False, True])
def test_blocks_of_different_lengths_get_their_own_adapters(server, models, pads):
    names, prompts = list(models), [random_ids(n) for n in (9, 40, 5, 21)]
    expected = [greedy(models[n], ids, 40) for n, ids in zip(names, prompts, strict=True)]
    sampling = [
        servers.request(None, 40, custom_params={"script": script, "width": width, "pads": pads})
        for script, width in zip(expected, (3, 12, 7, 1), strict=True)
    ]
    body = {"input_ids": prompts, "lora_path": names}
    body["sampling_params"] = [own["sampling_params"] for own in sampling]
    replies = server.http.post("/generate", json=body).json()
    assert [reply["output_ids"] for reply in replies] == expected
    assert replies[1]["meta_info"]["spec_verify_ct"] <= 5


def test_prompt_log_probabilities_are_pefts(server, models):
    names, prompts = list(models), [random_ids(n) for n in (90, 33, 150, 20)]
    replies = server.generate(prompts, 2, SCORED | {"lora_path": names})
    for name, prompt, reply in zip(names, prompts, replies, strict=True):
        expected = adapters.scores(models[name], prompt)
        torch.testing.assert_close(adapters.served_scores(reply), expected, atol=1e-3, rtol=0)


def test_prefixes_of_different_adapters_never_mix(server, models):
    server.flush()
    prompt = random_ids(140)
    for cached in (0, 128):
        for name, model in models.items():
            reply = server.generate(prompt, 8, {"lora_path": name})
            assert reply["meta_info"]["cached_tokens"] == cached
            assert reply["output_ids"] == greedy(model, prompt, 8)
    (state,) = server.http.get("/server_info").json()["internal_states"]
    posing = servers.request(prompt, 8, {"extra_key": state["loaded_lora_ids"]["attention"]})
    assert server.http.post("/generate", json=posing).status_code == 400


def test_a_name_that_is_loaded_again_has_its_new_weights(server, llama, models, tmp_path):
    """The folder is the same too. With five adapters, the four slots must also take turns."""
    prompt = random_ids(140)
    for seed in (1, 2):
        adapters.save(llama, tmp_path, seed, **adapters.KINDS["attention"])
        assert adapters.load(server, "late", tmp_path).is_success
        late = adapters.plain(llama, tmp_path)
        reply = server.generate(prompt, 8, {"lora_path": "late"})
        assert reply["meta_info"]["cached_tokens"] == 0
        assert reply["output_ids"] == greedy(late, prompt, 8)
        assert_as_peft(server, models | {"late": late}, [*models, "late"], 8)
        assert adapters.unload(server, "late").is_success


def each(change):
    return {"tensors": lambda stored: {name: change(name, x) for name, x in stored.items()}}


def without(part):
    return {"tensors": lambda stored: {k: x for k, x in stored.items() if part not in k}}


def with_extra(*names):
    return {"tensors": lambda stored: stored | {name: torch.ones(4, 4) for name in names}}


BROKEN = {
    "where SGLang expects [12, 72]": each(lambda k, x: x[:, 1:].clone() if "_A" in k else x),
    "where SGLang expects [256, 4]": each(lambda k, x: x.repeat(2, 1) if "_B" in k else x),
    "not all finite": each(lambda k, x: x / 0),
    "without its other factor": without("lora_B"),
    "lacks a tensor": without("v_proj"),
    "has no tensors": without("lora"),
    "only LoRA's two factors": with_extra("base_model.model.model.norm.weight"),
    "has no place": with_extra(f"{FIRST}gate.lora_A.weight", f"{FIRST}gate.lora_B.weight"),
    "has no layer": with_extra("base_model.model.model.layers.7.mlp.down_proj.lora_A.weight"),
    "a lora_alpha for each module": {"alpha_pattern": {"q_proj": 3}},
    "weights that pissa had changed": {"init_lora_weights": "pissa"},
    "lora_alpha='8'": {"lora_alpha": "8"},
    "--max-lora-rank": {"r": 64},
}


def test_unknown_and_broken_adapters_get_a_400(server, folders, models, tmp_path):
    for index, (cause, change) in enumerate(BROKEN.items()):
        folder = adapters.changed(folders["attention"], tmp_path / str(index), **change)
        response = adapters.load(server, "broken", folder)
        assert response.status_code == 400 and cause in response.text, (cause, response.text)
    (folder / "adapter_config.json").write_text("{")
    assert adapters.load(server, "broken", folder).status_code == 400
    assert adapters.unload(server, "broken").status_code == 400
    asking = server.http.post("/generate", json=servers.request([1], 1, {"lora_path": "broken"}))
    assert asking.status_code == 400 and "broken" in asking.text
    assert_as_peft(server, models, list(models), 4)


def test_the_base_weights_can_be_updated_under_the_adapters(server, checkpoint, llama, folders):
    for source in (checkpoint("llama", 1), llama):
        update = server.http.post("/update_weights_from_disk", json={"model_path": str(source)})
        assert update.is_success, update.text
        models = {name: adapters.plain(source, folder) for name, folder in folders.items()}
        assert_as_peft(server, models, list(models), 8)


@pytest.mark.exhaustive
def test_a_hybrid_whose_attention_has_a_gate(tmp_path):
    source = hybrids.checkpoint("qwen3_5_text", tmp_path / "model")
    kinds = {"both": {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj", "down_proj"]}}
    folders = adapters.save_all(source, tmp_path, kinds)
    models = {name: adapters.plain(source, folder) for name, folder in folders.items()}
    flags = f"--pool-gb 0.03 {adapters.flags(folders)}"
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path) as server:
        assert_as_peft(server, models, list(models))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2", "--tp-size 2"),
        *((name, "--lora-target-modules all") for name in ("qwen3_moe", "gemma3")),
    ],
)
def test_other_models_and_two_ranks(name, flags, tmp_path):
    source = tiny.save(tiny.model(name, final_logit_softcapping=None), tmp_path / "model")
    kinds = adapters.KINDS if name == "qwen2" else adapters.ANY_MODEL
    folders = adapters.save_all(source, tmp_path, kinds)
    models = {name: adapters.plain(source, folder) for name, folder in folders.items()}
    flags = f"--pool-gb 0.03 -- {flags} {adapters.flags(folders)}"
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path) as server:
        assert_as_peft(server, models, list(models))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.* ruins this model")
def test_sglangs_own_kernels_and_graphs_on_the_pretended_gpu(tmp_path):
    """With packed weights, INT4 pages and padded drafts. The last prompt is scored in steps."""
    model = tiny.model(hidden_size=128, intermediate_size=128, head_dim=64, num_attention_heads=2)
    source = tiny.save(model, tmp_path / "model")
    bundle = accel.compress(
        source, tmp_path / "bundle", kv="int4", recent=8, weights="rrq", calibration_tokens=0
    )
    kinds = {name: adapters.KINDS[name] | {"r": 16} for name in ("attention", "tables")}
    folders = adapters.save_all(source, tmp_path, kinds)
    names, prompts = list(folders), [random_ids(n) for n in (40, 30, 35)]
    flags = f"--draft lookup --speculative-num-draft-tokens 4 {adapters.flags(folders)}"
    # SGLang's cache of launches takes no interpreted kernel.
    env = servers.environment(SGLANG_USE_CUSTOM_TRITON_KERNEL_CACHE="0")
    with card.serving(bundle, flags, tmp_path, env) as server:
        with adapters.as_admin(server).passes() as passes:
            replies = server.generate(prompts, 12, LOGPROBS | {"lora_path": names})
        scored = server.generate(prompts, 1, SCORED | {"lora_path": names})
    assert all(x.replays for x in passes if x.mode == "DECODE")
    for name, prompt, reply, scores in zip(names, prompts, replies, scored, strict=True):
        hosts = [accel.load(bundle, adapter=folders[name], kv=kv) for kv in ("int4", "exact")]
        assert_agrees(*hosts, prompt, reply)
        adapters.assert_scores_agree(*hosts, prompt, scores)
