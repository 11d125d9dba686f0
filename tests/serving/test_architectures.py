"""Today's families, tiny and random, against transformers and against the transformers host."""

import functools

import pytest
import torch

import accel
from tests import tiny, zoo
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, random_ids

pytestmark = servers.needs_sglang
FLAGS = "--max-total-tokens 4096 --max-running-requests 4 --chunked-prefill-size 256"
# Each has a way of its own through the plugin: two head sizes and shared K and V, learned sinks,
# and SGLang's transformers fallback.
DISTINCT = ("gemma4_text", "gpt_oss", "smollm3")
OTHERS = ("gemma3_text", "olmo2", "phi3", "gemma2", "glm4_moe", "llama4_text")
FAMILIES = [*DISTINCT, *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in OTHERS)]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def saved(kind):
        return tiny.save(zoo.model(kind), tmp_path_factory.mktemp(kind))

    return saved


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe", "gpt2"])
def test_a_server_agrees_with_the_transformers_host(checkpoint, tmp_path, name):
    bundle = accel.compress(checkpoint(name), tmp_path / "int2", kv="int2", recent=16)
    models, prompt = (accel.load(bundle), accel.load(bundle, kv="exact")), random_ids(300)
    with servers.running((*servers.ACCEL_SERVE, bundle), "--pool-gb 0.01", tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 30, LOGPROBS))


@pytest.mark.parametrize("kind", FAMILIES)
def test_exact_pages_give_transformers_tokens(family, tmp_path, kind):
    plain, prefix = tiny.plain(family(kind)), random_ids(200)
    prompts = [prefix + random_ids(9), random_ids(3), random_ids(600)]
    with servers.running((*servers.ACCEL_SERVE, family(kind)), FLAGS, tmp_path) as server:
        replies = [server.generate(prefix, 150), *server.generate(prompts, 150)]
    assert replies[1]["meta_info"]["cached_tokens"] == 192
    for prompt, reply in zip([prefix, *prompts], replies, strict=True):
        assert reply["output_ids"] == greedy(plain, prompt, 150)


@pytest.mark.parametrize("kind", FAMILIES)
def test_int4_pages_agree_with_the_transformers_host(family, tmp_path, kind):
    models = (accel.load(family(kind), kv="int4", recent=8), accel.load(family(kind)))
    prompt, flags = random_ids(400), f"--kv int4 --recent 8 {FLAGS}"
    with servers.running((*servers.ACCEL_SERVE, family(kind)), flags, tmp_path) as server:
        first, again = (server.generate(prompt, 60, LOGPROBS) for _ in range(2))
        scored = server.generate(prompt[::-1], 0, LOGPROBS | {"logprob_start_len": 200})
    assert_agrees(*models, prompt, first, [256])
    assert again["meta_info"]["cached_tokens"] == 384
    assert_agrees(*models, prompt, again, [256])

    ids = torch.tensor([prompt[::-1]])
    served = torch.tensor([entry[0] for entry in scored["meta_info"]["input_token_logprobs"][1:]])
    packed, exact = (
        tiny.decoded_logits(model, ids, 200)[0, :-1].log_softmax(-1).gather(1, ids[0, 201:, None])
        for model in models
    )
    assert (served - packed[:, 0]).square().mean() < (exact - packed).square().mean() / 10
