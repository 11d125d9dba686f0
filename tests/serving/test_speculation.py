"""Drafts on an exact pool, on a tiny Qwen3: the output must be that of plain decoding."""

import json
import re
from collections import Counter

import pytest
import torch

from tests import tiny
from tests.serving import servers, stress
from tests.serving.agreement import (
    LOGPROBS,
    assert_trees_change_nothing,
    chat_ids,
    drafter_rounds,
    greedy,
    random_ids,
)
from tests.serving.scripted_plugin import run_ahead

pytestmark = servers.needs_sglang
COUNTING = ", ".join(map(str, range(1, 21)))


@pytest.fixture(scope="module")
def plain(checkpoint):
    return tiny.plain(checkpoint("qwen3"))


@pytest.fixture(scope="module")
def started(checkpoint, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    command, env = (
        (*servers.ACCEL_SERVE, checkpoint("qwen3")),
        servers.with_plugin(folder, "scripted_plugin"),
    )
    flags = f"--draft {trained('qwen3')} -- {stress.FLAGS}"
    with servers.running(command, flags, folder, env) as server:
        yield server


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def server(started, request):
    with run_ahead(started, request.param == "as on a GPU"):
        yield started


@pytest.fixture(scope="module")
def case(plain):
    """A prompt, and an answer whose first tokens all differ."""
    torch.manual_seed(0)
    prompts = (random_ids(50) for _ in range(100))
    return next((p, a) for p in prompts if len(set((a := greedy(plain, p, 80))[:8])) == 8)


def scripted(script, **more):
    return {"custom_params": {"script": script, **more}}


def encoded(text):
    return tiny.tokenizer()(text).input_ids


def streamed(server, body):
    with server.http.stream("POST", "/generate", json=body | {"stream": True}) as response:
        return [
            json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {")
        ]


def test_the_drafter_has_a_budget_for_every_request(started):
    assert re.search(r"the drafter has \d+ bytes for 16 requests\n", started.log)


def test_drafts_give_transformers_float32_tokens_in_fewer_passes(server, plain):
    prompts = [random_ids(length) for length in (1, 64, 300)]
    for prompt, reply in zip(prompts, server.generate(prompts, 100), strict=True):
        assert reply["output_ids"] == greedy(plain, prompt, 100)
    looping = server.generate([5] * 40, 300, logit_bias={"5": 100})
    assert looping["output_ids"] == [5] * 300
    assert looping["meta_info"]["spec_verify_ct"] < 299


def test_the_drafter_is_accepted_as_in_the_transformers_host(server, checkpoint, trained):
    """The second prompt is read in chunks."""
    server.flush()
    prompts = chat_ids()
    replies = server.generate(prompts, 60, custom_params={"alone": True})
    expected = [drafter_rounds(checkpoint("qwen3"), trained("qwen3"), p, 60) for p in prompts]
    assert [reply["meta_info"]["spec_verify_ct"] for reply in replies] == expected
    assert sum(expected) < 0.9 * 3 * 59


def test_ragged_blocks_with_wrong_drafts_change_nothing(server, plain):
    prompts = [random_ids(length) for length in (3, 60, 63, 130)]
    answers = [greedy(plain, prompt, 100) for prompt in prompts]
    spoilt = [
        [(t + (i % n == 0)) % 256 if i % n == 0 else t for i, t in enumerate(a)]
        for a, n in zip(answers, (1, 3, 7, 1000), strict=True)
    ]
    body = servers.request(prompts, 100, LOGPROBS)
    body["sampling_params"] = [
        body["sampling_params"] | scripted(script, width=width)
        for script, width in zip(spoilt, (5, 2, 16, 31), strict=True)
    ]
    replies = server.http.post("/generate", json=body).json()
    assert [reply["output_ids"] for reply in replies] == answers
    assert [reply["meta_info"]["spec_verify_ct"] for reply in replies] == [99, 33, 15, 4]
    for prompt, answer, reply in zip(prompts, answers, replies, strict=True):
        logits = plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        served = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert served == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "sampling_seed": 3}])
def test_trees_change_nothing(started, sampling):
    assert_trees_change_nothing(started, [random_ids(n) for n in (1, 60, 130)], 100, **sampling)


def test_d3_output_ends_at_the_first_end_token_of_a_block(server, case):
    prompt, answer = case
    for stops, length in (([answer[2]], 3), ([answer[5], answer[3]], 4), ([answer[0]], 1)):
        ending = {"ignore_eos": False, "stop_token_ids": stops}
        reply = server.generate(prompt, 40, **ending, **scripted(answer))
        assert reply["output_ids"] == answer[:length]
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"


def test_d3_an_end_token_in_the_prompt_or_in_a_refused_draft_stops_nothing(server, plain):
    prompt = [*random_ids(20), tiny.END]
    answer = greedy(plain, prompt, 12)
    assert tiny.END not in answer
    reply = server.generate(prompt, 12, ignore_eos=False, **scripted([tiny.END] * 12))
    assert reply["output_ids"] == answer


@pytest.mark.parametrize(("stop", "width"), [("3,", 15), ("5, 6, 7", 6)])
def test_d4_nothing_past_a_stop_string_is_streamed(server, stop, width):
    drafts = scripted(encoded(COUNTING), width=width)
    events = streamed(server, servers.request([1], 90, regex=COUNTING, stop=[stop], **drafts))
    expected = COUNTING[: COUNTING.index(stop)]
    assert events[-1]["text"] == expected
    assert all(expected.startswith(event["text"]) for event in events)
    assert events[-1]["meta_info"]["spec_verify_ct"] <= 3


@pytest.mark.parametrize(("limit", "length", "reason"), [(5, 3, "stop"), (2, 2, "length")])
def test_d5_the_limit_does_not_hide_a_stop(server, case, limit, length, reason):
    prompt, answer = case
    ending = {"ignore_eos": False, "stop_token_ids": [answer[2]]}
    reply = server.generate(prompt, limit, **ending, **scripted(answer))
    assert reply["output_ids"] == answer[:length]
    assert reply["meta_info"]["finish_reason"]["type"] == reason


@pytest.mark.parametrize("stop", [None, "3"])
def test_d6_text_ids_logprobs_and_usage_describe_the_same_tokens(server, stop):
    answer = encoded(COUNTING)
    for limit in range(1, 21):
        sampling = {"regex": COUNTING, "stop": stop, "no_stop_trim": True}
        body = servers.request([1], limit, LOGPROBS, **sampling, **scripted(answer, width=7))
        count = min(limit, COUNTING.index(stop) + 1) if stop else limit
        for reply in (server.http.post("/generate", json=body).json(), streamed(server, body)[-1]):
            meta = reply["meta_info"]
            assert (reply["text"], reply["output_ids"]) == (COUNTING[:count], answer[:count])
            assert [entry[1] for entry in meta["output_token_logprobs"]] == answer[:count]
            assert meta["completion_tokens"] == len(meta["output_top_logprobs"]) == count


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 0.5}, {"repetition_penalty": 2}]
)
def test_d7_penalties_count_accepted_drafts(server, plain, penalty):
    prompt, favoured = random_ids(10), range(5, 25)
    bias = {"logit_bias": dict.fromkeys(map(str, favoured), 50)}
    answer = []
    for _ in range(30):
        logits = plain(torch.tensor([prompt + answer])).logits[0, -1].detach()
        for token, count in Counter(answer).items():
            logits[token] -= penalty.get("presence_penalty", 0)
            logits[token] -= count * penalty.get("frequency_penalty", 0)
            logits[token] /= penalty.get("repetition_penalty", 1) ** logits[token].sign()
        answer.append(favoured[logits[favoured].argmax()])
    unpenalised = server.generate(prompt, 30, **bias, **scripted([]))["output_ids"]
    assert unpenalised != answer
    for script in (answer, unpenalised):
        reply = server.generate(prompt, 30, **bias, **penalty, **scripted(script))
        assert reply["output_ids"] == answer


def test_d7_min_new_tokens_holds_inside_a_block(server):
    eager = {"logit_bias": {str(tiny.END): 100, "5": 50}, "ignore_eos": False}
    reply = server.generate([1], 30, min_new_tokens=10, **eager, **scripted([5] * 30))
    assert reply["output_ids"] == [5] * 10 + [tiny.END]
    assert reply["meta_info"]["spec_verify_ct"] == 1


@pytest.mark.parametrize("draft", ['{"name"', '{"ok":true}{"ok"', '{"ok":false}'])
def test_d8_a_draft_that_breaks_the_grammar_is_refused(server, draft):
    grammar = {"regex": r'\{"ok":true\}', "ignore_eos": False}
    reply = server.generate([1], 30, **grammar, **scripted(encoded(draft)))
    assert reply["text"] == '{"ok":true}'
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"


@pytest.mark.parametrize("limits", [{}, {"top_p": 0.8, "top_k": 50}])
def test_a_seed_gives_one_text_whatever_is_drafted(server, case, limits):
    def sampled(seed, script):
        sampling = {"temperature": 0.9, "sampling_seed": seed, **limits, **scripted(script)}
        return server.generate(case[0], 60, **sampling)

    answer = sampled(1, [])["output_ids"]
    assert answer != sampled(2, [])["output_ids"]
    assert sampled(1, case[1])["output_ids"] == answer
    drafted = sampled(1, answer)
    assert (drafted["output_ids"], drafted["meta_info"]["spec_verify_ct"]) == (answer, 2)


def test_sampling_follows_the_targets_distribution(server, plain, case):
    (prompt, answer), draws = case, 1500
    chances = {(): 1.0}
    for _ in range(3):
        ids = torch.tensor([prompt + list(start) for start in chances])
        best = plain(ids).logits[:, -1].topk(2)
        chances = {
            (*start, token): chance * share
            for (start, chance), tokens, shares in zip(
                chances.items(),
                best.indices.tolist(),
                (best.values / 0.7).softmax(-1).tolist(),
                strict=True,
            )
            for token, share in zip(tokens, shares, strict=True)
        }
    replies = server.generate([prompt] * draws, 4, temperature=0.7, top_k=2, **scripted(answer))
    seen = Counter(tuple(reply["output_ids"][:3]) for reply in replies)
    assert seen.keys() <= chances.keys()
    assert any(reply["meta_info"]["spec_verify_ct"] == 1 for reply in replies)
    # With 7 degrees of freedom, chance passes 40 about once in a million runs.
    assert sum((seen[k] - draws * p) ** 2 / (draws * p) for k, p in chances.items()) < 40


def test_200_mixed_requests_get_transformers_tokens_and_every_page_returns(server, plain):
    for prompt, reply in stress.run(server):
        answer = torch.tensor(reply["output_ids"])
        logits = plain(torch.tensor([prompt + reply["output_ids"]])).logits[0, len(prompt) - 1 : -1]
        logits[:, tiny.END] -= 100
        # Among 15,000 tokens, two logits may tie to within rounding.
        assert (logits.amax(1) - logits.gather(1, answer[:, None])[:, 0]).max() < 1e-4
