"""Adapters and tool calls, on a bundle with packed weights, INT4 pages, eviction and drafts."""

import json
import re

import pytest

import accel
from tests import tiny
from tests.serving import adapters, servers
from tests.serving.agreement import LOGPROBS, assert_agrees, random_ids

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]
CACHE = {"recent": 16, "evict": "window", "kv_budget": 320}
# SGLang takes a template with this switch for Qwen3's.
SWITCH = "{% if enable_thinking is defined and enable_thinking is false %}.{% endif %}"
CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = {
    "name": "weather",
    "strict": True,
    "parameters": PARAMETERS | {"additionalProperties": False},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny.model(hidden_size=256, intermediate_size=128)
    folder, tokenizer = tiny.save(model, tmp_path_factory.mktemp("source")), tiny.tokenizer()
    tokenizer.chat_template += SWITCH
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bundle(source):
    return accel.compress(
        source, source.parent / "packed-lora", kv="int4", weights="rrq", calibration_tokens=0
    )


@pytest.fixture(scope="module")
def folders(source, tmp_path_factory):
    return adapters.save_all(source, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def models(bundle, folders):
    """The transformers host with the server's cache, and with an exact one."""
    return {
        name: [accel.load(bundle, adapter=folder, **cache) for cache in (CACHE, {"kv": "exact"})]
        for name, folder in folders.items()
    }


@pytest.fixture(scope="module")
def started(bundle, folders, tmp_path_factory):
    options = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in CACHE.items())
    flags = f"{options} --draft lookup -- --max-total-tokens 8192 {adapters.flags(folders)}"
    flags += " --constrained-json-disable-any-whitespace"
    folder = tmp_path_factory.mktemp("served")
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, folder) as server:
        yield adapters.as_admin(server)


@pytest.fixture
def server(started):
    started.flush()
    return started


@pytest.mark.parametrize(("length", "tokens"), [(60, 60), (100, 340)], ids=["whole", "evicting"])
def test_a_mixed_batch_agrees_with_the_transformers_host(server, models, length, tokens):
    prompts = [random_ids(length + extra) for extra in range(len(models))]
    replies = server.generate(prompts, tokens, LOGPROBS | {"lora_path": list(models)})
    for pair, prompt, reply in zip(models.values(), prompts, replies, strict=True):
        assert_agrees(*pair, prompt, reply)


def test_a_prefix_hit_gets_its_own_adapters_pages_and_sinks(server, models):
    prefix, rest = random_ids(64), random_ids(10)

    def hit(name, after):
        server.flush()
        for other in after:
            first = server.generate([*prefix, 7], 1, {"lora_path": other})
            assert first["meta_info"]["cached_tokens"] == 0
        reply = server.generate(prefix + rest, 30, LOGPROBS | {"lora_path": name})
        assert reply["meta_info"]["cached_tokens"] == 64
        return reply

    for name, pair in models.items():
        alone, among = hit(name, [name]), hit(name, models)
        assert_agrees(*pair, prefix + rest, among)
        # The first token's comes from the prefill, which no draft's timing changes.
        first, second = (x["meta_info"]["output_top_logprobs"][0] for x in (alone, among))
        assert first == second


def test_each_step_of_a_scored_batch_has_its_requests_adapters(server, models):
    prompts = [random_ids(length) for length in (130, 70, 200, 100)]
    scored = {"return_logprob": True, "logprob_start_len": 0, "lora_path": list(models)}
    replies = server.generate(prompts, 1, scored)
    for pair, prompt, reply in zip(models.values(), prompts, replies, strict=True):
        adapters.assert_scores_agree(*pair, prompt, reply)


def called(server, **fields):
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": 'Is {"city": "Oslo"} or {"city": "Lima"} wet?'}],
        "tools": [{"type": "function", "function": WEATHER}],
        "max_tokens": 200,
        "temperature": 0,
    }
    response = server.http.post("/v1/chat/completions", json=body | fields)
    assert response.is_success, response.text
    (choice,) = response.json()["choices"]
    assert choice["finish_reason"] == "tool_calls", choice
    call = choice["message"]["tool_calls"][0]["function"]
    return call["name"], json.loads(call["arguments"])["city"]


def test_sglang_chooses_the_parser_of_tool_calls_from_a_bundles_template(server):
    """A pattern makes the random model write the call."""
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert called(server, regex=re.escape(text).replace("\\\n", "\n").replace("\\ ", " ")) == (
        "weather",
        "Oslo",
    )
    assert server.http.get("/model_info").json()["tool_call_parser"] == "qwen"


@pytest.mark.parametrize("adapter", [None, "linear"])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_required_tool_call_follows_its_grammar_under_drafts(server, choice, adapter):
    """The grammar allows text after the call, which a random model would never end."""
    ending = {str(tiny.END): 100}
    name, city = called(server, tool_choice=choice, logit_bias=ending, lora_path=adapter)
    assert name == "weather" and city in CITY["enum"]
