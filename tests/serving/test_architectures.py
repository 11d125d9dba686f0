"""Today's families, tiny and random, against transformers and against the transformers host."""

import functools
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import accel
from tests import tiny, zoo
from tests.serving import launching, servers
from tests.serving.agreement import LOGPROBS, assert_agrees, divergence, greedy, random_ids

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]
FLAGS = (
    "--max-total-tokens 4096 --max-running-requests 4 --chunked-prefill-size 256 "
    "--disable-multimodal"
)
# Each has a way of its own through the plugin: two head sizes and shared K and V, learned sinks,
# and SGLang's transformers fallback.
DISTINCT = ("gemma4_text", "gpt_oss", "smollm3")
OTHERS = ("gemma2", "gemma3_text", "gemma3", "gemma4", "olmo2", "phi3", "glm4_moe")
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
# What published checkpoints have, and the default configs lack.
CHANGES = {
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma4_text": {"final_logit_softcapping": 3.0},
    "gemma4": {"vision_config": _VISION},
}
FAMILIES = [*DISTINCT, *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in OTHERS)]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def saved(kind):
        folder = tiny.save(zoo.model(kind, **CHANGES.get(kind, {})), tmp_path_factory.mktemp(kind))
        if kind == "gemma3":
            # As published: the tower has no head, and SGLang knows only its old names.
            tensors, old = load_file(file := folder / "model.safetensors"), "tower.vision_model."
            kept = {k: x.clone() for k, x in tensors.items() if "tower.head." not in k}
            save_file(
                {k.replace("tower.", old): x for k, x in kept.items()}, file, {"format": "pt"}
            )
        return folder

    return saved


def serving(family, kind, flags, folder):
    """A tiny wrapper has no processor for its images, so its tokenizer is a text model's."""
    flags += f" {FLAGS} --tokenizer-path {family('phi3')}"
    return servers.running((*servers.ACCEL_SERVE, family(kind)), flags, folder)


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3_moe", "gpt2"])
def test_a_server_agrees_with_the_transformers_host(checkpoint, tmp_path, name):
    bundle = accel.compress(checkpoint(name), tmp_path / "int2", kv="int2", recent=16)
    models, prompt = (accel.load(bundle), accel.load(bundle, kv="exact")), random_ids(300)
    with servers.running((*servers.ACCEL_SERVE, bundle), "--pool-gb 0.01", tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 30, LOGPROBS))


def test_window_pages_are_freed_and_used_again(family, tmp_path):
    """The window pages hold a fraction of the tokens that run at once."""
    plain, prompts = tiny.plain(family("gpt_oss")), [random_ids(n) for n in (900, 700, 500, 30)]
    flags = "--max-total-tokens 4096 --max-running-requests 4 --chunked-prefill-size 128"
    with servers.running((*servers.ACCEL_SERVE, family("gpt_oss")), flags, tmp_path) as server:
        replies = server.generate(prompts, 100)
        held = int(re.search(r"2 sliding-window layers hold (\d+) tokens", server.log)[1])
    assert held < sum(map(len, prompts)) and "#running-req: 4" in server.log
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["meta_info"]["num_retractions"] == 0
        assert reply["output_ids"] == greedy(plain, prompt, 100)


def test_a_model_that_cannot_be_probed_is_read_from_its_modules(tmp_path):
    """GPT-J has an attention of its own in transformers, and turns a part of each head."""
    sizes = {"n_embd": 96, "n_head": 4, "n_layer": 2, "rotary_dim": 8, "n_positions": 1024}
    config = transformers.GPTJConfig(
        vocab_size=tiny.VOCABULARY,
        bos_token_id=None,
        eos_token_id=tiny.END,
        initializer_range=0.12,
        **sizes,
    )
    folder = tiny.save(transformers.GPTJForCausalLM(config), tmp_path / "model")
    plain, prompt = transformers.GPTJForCausalLM.from_pretrained(folder), random_ids(300)
    with servers.running(
        (*servers.ACCEL_SERVE, folder), f"--kv int8 --recent 8 {FLAGS}", tmp_path
    ) as server:
        reply = server.generate(prompt, 40, LOGPROBS)
    ids = torch.tensor([prompt + reply["output_ids"]])
    expected = plain(ids).logits[0, 299:-1].log_softmax(1).gather(1, ids[0, 300:, None])[:, 0]
    served = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert served == pytest.approx(expected.tolist(), abs=0.02)


def test_what_cannot_be_served_is_refused_by_name(family, tmp_path):
    words = {kind: family(kind) for kind in ("gpt_oss", "gemma3", "llama4_text")}
    for kind, name in {
        "gptj": "GPTJForCausalLM",
        "whisper": "WhisperForConditionalGeneration",
    }.items():
        words[kind] = tmp_path / kind
        transformers.AutoConfig.for_model(kind, architectures=[name]).save_pretrained(words[kind])
    words["packed"] = accel.compress(
        family("phi3"), tmp_path / "packed", weights="rrq", calibration_tokens=0
    )
    reasons = {
        "gpt_oss --accel-kv int4 --model-impl transformers": "leave out this model's learned sinks",
        "gemma3 --accel-kv int4 --enable-multimodal": "attend in both directions",
        "llama4_text --accel-kv int4": "Llama 4's RoPE and experts only on a GPU",
        "gptj --accel-evict snapkv": "evict needs a model that accel can also run in transformers",
        "whisper --accel-kv int4": "'whisper', which has an encoder",
        "packed --accel-kv int4": "does not serve a packed 'phi3'",
    }
    found = launching.outcomes({line: line for line in reasons}, words, tmp_path)
    for line, reason in reasons.items():
        assert reason in found[line]["error"]


@pytest.mark.parametrize("kind", ["smollm3", pytest.param("olmo2", marks=pytest.mark.exhaustive)])
def test_packed_weights_agree_with_the_transformers_host(family, tmp_path, kind):
    bundle = accel.compress(
        family(kind), tmp_path / "packed", weights="rrq", calibration_tokens=0, kv="int2", recent=8
    )
    models, prompt = (accel.load(bundle), accel.load(bundle, kv="exact")), random_ids(200)
    with servers.running((*servers.ACCEL_SERVE, bundle), FLAGS, tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 30, LOGPROBS))


@pytest.mark.parametrize("kind", FAMILIES)
def test_exact_pages_give_transformers_tokens(family, tmp_path, kind):
    plain, prefix = tiny.plain(family(kind)), random_ids(200)
    prompts = [prefix + random_ids(9), random_ids(3), random_ids(600)]
    with serving(family, kind, "", tmp_path) as server:
        replies = [server.generate(prefix, 150), *server.generate(prompts, 150)]
        assert ("operator by operator" not in server.log) == (kind in ("smollm3", "phi3"))
    assert replies[1]["meta_info"]["cached_tokens"] == 192
    for prompt, reply in zip([prefix, *prompts], replies, strict=True):
        assert reply["output_ids"] == greedy(plain, prompt, 150)


@pytest.mark.parametrize("kind", FAMILIES)
def test_int4_pages_agree_with_the_transformers_host(family, tmp_path, kind):
    models = (accel.load(family(kind), kv="int4", recent=8), accel.load(family(kind)))
    prompt = random_ids(400)
    with serving(family, kind, "--kv int4 --recent 8", tmp_path) as server:
        first, again = (server.generate(prompt, 60, LOGPROBS) for _ in range(2))
        scored = server.generate(prompt[::-1], 0, LOGPROBS | {"logprob_start_len": 200})
    assert_agrees(*models, prompt, first, [256])
    assert again["meta_info"]["cached_tokens"] == 384
    assert_agrees(*models, prompt, again, [256])

    ids, top = torch.tensor([prompt[::-1]]), scored["meta_info"]["input_top_logprobs"][1:]
    served, tokens = (torch.tensor([[x[part] for x in step] for step in top]) for part in (0, 1))
    packed, exact = (
        tiny.decoded_logits(model, ids, 200)[0, :-1].log_softmax(-1).gather(1, tokens)
        for model in models
    )
    assert divergence(packed, served) < divergence(exact, packed) / 10
