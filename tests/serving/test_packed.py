"""SGLang's own launcher with a packed pool, on a tiny Qwen2."""

import json

import pytest

import accel
from tests import tiny
from tests.serving import agreement, servers, stress
from tests.serving.agreement import LOGPROBS, assert_agrees, random_ids

pytestmark = servers.needs_sglang


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.model("qwen2", use_sliding_window=False, layer_types=None, hidden_size=256)
    return tiny.save(model, tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="module")
def models(folder):
    return accel.load(folder, kv="int4", recent=16), accel.load(folder)


@pytest.fixture(scope="module")
def started(folder, tmp_path_factory):
    flags = f"--accel-kv int4 --accel-recent 16 {stress.FLAGS}"
    command = (*servers.LAUNCH_SERVER, folder)
    with servers.running(command, flags, tmp_path_factory.mktemp("packed")) as server:
        yield server


@pytest.fixture
def server(started):
    started.flush()
    return started


def test_the_overlap_scheduler_runs_on_our_pool(server):
    info = server.http.get("/server_info").json()
    assert (info["attention_backend"], info["page_size"]) == ("accel", 64)
    assert not info["disable_overlap_schedule"]
    assert "operator by operator" not in server.log


@pytest.mark.parametrize(("length", "cuts"), [(1, ()), (3, ()), (64, ()), (700, (256, 512))])
def test_it_agrees_with_the_transformers_host(server, models, length, cuts):
    prompt = random_ids(length)
    assert_agrees(*models, prompt, server.generate(prompt, 100, LOGPROBS), cuts)


def test_it_agrees_in_a_batch(server, models):
    prompts = [random_ids(length) for length in (5, 60, 64, 17)]
    for prompt, reply in zip(prompts, server.generate(prompts, 100, LOGPROBS), strict=True):
        assert_agrees(*models, prompt, reply)


def test_k11_a_prefix_hit_beside_a_fresh_prompt_has_exact_sinks(server, models):
    prefix = random_ids(64)
    server.generate([*prefix, 7], 1)
    # Others write their own sinks to the residual windows that the next two will get.
    server.generate([random_ids(8) for _ in range(4)], 2)
    prompts = [random_ids(100), prefix + random_ids(10)]
    replies = server.generate(prompts, 100, LOGPROBS)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 64]
    for prompt, reply in zip(prompts, replies, strict=True):
        between_hosts, of_format = agreement.distances(*models, prompt, reply)
        # Stricter than the promise, since the sinks are only 4 of this prefix's 64 tokens.
        assert between_hosts < of_format / 100


def test_k11_a_request_survives_the_abort_of_one_that_shares_its_prefix(server, models):
    prefix = random_ids(128)
    server.generate([*prefix, 7], 1)
    doomed, survivor = prefix + random_ids(5), prefix + random_ids(9)

    def stream(prompt, tokens, **extra):
        body = servers.request(prompt, tokens, {"stream": True, **extra})
        return server.http.stream("POST", "/generate", json=body)

    with stream(doomed, 600, rid="doomed") as first, stream(survivor, 300, **LOGPROBS) as second:
        first_lines, second_lines = first.iter_lines(), second.iter_lines()
        next(first_lines), next(second_lines)
        server.http.post("/abort_request", json={"rid": "doomed"})
        assert _last_event(first_lines)["meta_info"]["finish_reason"]["type"] == "abort"
        server.generate(random_ids(200), 50)
        reply = _last_event(second_lines)
    assert reply["meta_info"]["cached_tokens"] == 128
    assert_agrees(*models, survivor, reply)


def _last_event(lines):
    return json.loads([line for line in lines if line.startswith("data: {")][-1][5:])


def test_a_prefix_whose_sinks_were_dropped_is_read_again(server, models):
    prompt = random_ids(80)
    server.generate(prompt, 1)
    for _ in range(16):
        server.generate(random_ids(5), 1)
    for cached in (0, 64):
        reply = server.generate(prompt, 60, LOGPROBS)
        assert reply["meta_info"]["cached_tokens"] == cached
        assert_agrees(*models, prompt, reply)
    assert "prompts start in more than 16 ways" in server.log


def test_200_mixed_requests_are_answered_and_every_page_returns(server, models):
    # Where the scheduler cuts a prompt is not known, so only the format's own error is a bound.
    pairs = [agreement.distances(*models, *answered) for answered in stress.run(server)]
    typical = sum(of_format for _, of_format in pairs) / len(pairs)
    assert max(between_hosts for between_hosts, _ in pairs) < typical
