"""`accel serve` on a bundle of SmolLM2-135M, through the `openai` client."""

import json

import openai
import pytest

import accel
from accel.data import prompts
from bench.core import passages, tasks
from bench.quality import needles
from tests import manual
from tests.commands.running import in_process
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, drafter_rounds

pytestmark = servers.needs_sglang


@pytest.fixture(scope="module")
def server(smol_int2, tmp_path_factory):
    command, folder = (*servers.ACCEL_SERVE, smol_int2), tmp_path_factory.mktemp("real")
    env = servers.with_plugin(folder, "scripted_plugin")
    flags = "--draft auto --recent 32 --pool-gb 0.2"
    # This one starts its processes just as a user's server does.
    with servers.running(command, flags, folder, env, forks=False) as server:
        yield server


@pytest.fixture(scope="module")
def ask(server, smol_int2):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == [str(smol_int2)]

    def ask(question, **options):
        messages = [{"role": "user", "content": question}]
        options = {"temperature": 0, "max_tokens": 30} | options
        return client.chat.completions.create(model=str(smol_int2), messages=messages, **options)

    return ask


def test_chat_completions_come_streamed_and_not(ask):
    question = "What is the capital of France?"
    answer = ask(question).choices[0].message.content
    assert "Paris" in answer
    pieces = [chunk.choices[0].delta.content for chunk in ask(question, stream=True)]
    assert len(pieces) > 3
    assert "".join(filter(None, pieces)) == answer


def test_the_manuals_client_gets_an_answer(server):
    names, client = {}, manual.blocks("docs/serving.md", "python")[0]
    exec(client.replace("http://127.0.0.1:30000", server.url), names)
    assert "blue" in names["answer"].choices[0].message.content


def test_top_p_keeps_to_the_likeliest_tokens_and_follows_its_seed(ask):
    def sampled(**options):
        return ask("Tell me a story.", temperature=1, **options).choices[0].message.content

    assert sampled(top_p=1e-6) == ask("Tell me a story.").choices[0].message.content
    assert sampled(top_p=0.9, seed=1) == sampled(top_p=0.9, seed=1) != sampled(top_p=0.9, seed=2)


def test_k11_it_quotes_from_a_cached_packed_prefix(server, smol):
    (haystack,) = passages.cut(smol.tokenizer, "prose", passages.language_reference(), 1, 600)
    needle = needles.needle_of(smol.tokenizer, 0)
    ids, count = needles.plant(haystack, [(0.3, needle)]) + needle.asked, needle.answer_tokens
    server.generate(ids[:590], 1)
    reply = server.generate(ids[:-count], count)
    assert reply["meta_info"]["cached_tokens"] == 576
    assert reply["output_ids"] == ids[-count:]


def test_it_agrees_with_the_transformers_host_alone_and_in_a_batch(server, smol, smol_int2):
    models = accel.load(smol_int2, recent=32), accel.load(smol_int2, kv="exact")
    texts = passages.texts().items()
    alone, *batch = (ids for text in texts for ids in passages.cut(smol.tokenizer, *text, 2, 200))
    replies = [server.generate(alone, 64, LOGPROBS), *server.generate(batch, 64, LOGPROBS)]
    for prompt, reply in zip([alone, *batch], replies, strict=True):
        assert_agrees(*models, prompt, reply)


def test_the_shipped_drafter_is_accepted_as_in_the_transformers_host(server, smol, smol_int2):
    prompt = prompts.encode_prompt(smol.tokenizer, tasks.MATHS[0])
    server.flush()
    reply = server.generate(prompt, 40, custom_params={"alone": True})
    rounds = drafter_rounds(smol_int2, "auto", prompt, 40, recent=32)
    assert reply["meta_info"]["spec_verify_ct"] == pytest.approx(rounds, abs=2)
    assert rounds < 30


def test_the_benchmark_loads_it(server, capsys):
    sizes = ("--concurrency=1", "--concurrency=3", "--context=60", "--new-tokens=12", "--rounds=2")
    urls = (server.url, f"{server.url}/v1/")
    before = server.log.count("#cached-token: 64")
    shared = ("--shared-prefix", "--concurrency=1", "--context=100", "--new-tokens=2")
    assert in_process(capsys, "accel-bench", "serve", server.url, *shared).code == 0
    assert server.log.count("#cached-token: 64") == before + 3

    result = in_process(capsys, "accel-bench", "serve", *urls, *sizes, "--api-key=hidden", "--json")
    assert "hidden" not in result.out
    rows = json.loads(result.out)["results"]["serving"]
    assert [row["concurrency"] for row in rows] == [1, 1, 3, 3]
    for row in rows:
        assert 30 < row["prompt_tokens"] < 120
        assert row["tokens_per_second"]["median"] > 0
        assert 0 < row["first_token_ms_median"] <= row["first_token_ms_p99"]
        assert 0 < row["inter_token_ms_median"] <= row["inter_token_ms_p99"]
