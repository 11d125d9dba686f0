"""No request ends a server, and a prompt's log-probabilities show what its cache loses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import accel
from accel.hf.model import runtime_of
from tests import tiny
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, random_ids
from tests.serving.bad_requests import REFUSED

pytestmark = servers.needs_sglang
HIDDEN = 256
SCORED = {"return_logprob": True, "logprob_start_len": 0}
SETTINGS = {
    "packed": {"kv": "int4", "recent": 16, "draft": "lookup"},
    "evicting": {"evict": "snapkv", "kv_budget": 192, "recent": 64},
    "scanning": {"scan": "fathom", "scan_keys": 128, "scan_from": 200},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": HIDDEN}
    return tiny.save(tiny.model(**shape), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module", params=SETTINGS.values(), ids=SETTINGS)
def saved(request, source, tmp_path_factory):
    """A server must take its settings from what `save_pretrained` has written."""
    folder, settings = tmp_path_factory.mktemp("saved"), dict(request.param)
    if "kv" in settings:
        # Both hosts then have the very same transform.
        source = accel.compress(source, folder / "bundle", kv=settings.pop("kv"))
    return tiny.save(accel.load(source, **settings), folder / "model")


@pytest.fixture(scope="module")
def server(saved):
    flags = "-- --max-total-tokens 8192 --chunked-prefill-size 256"
    with servers.running((*servers.ACCEL_SERVE, saved), flags, saved.parent) as server:
        yield server


@torch.no_grad()
def host_scores(model, prompt):
    ids = torch.tensor([prompt])
    return model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]


def test_prompt_log_probabilities_are_those_of_decoding(server, saved, source):
    """Alone, after the same prompt was cached, and in a batch with prompts that are not scored."""
    prompts, model = [random_ids(n) for n in (600, 333, 90)], accel.load(saved)
    replies = [server.generate(prompts[0], 1, SCORED)]
    server.generate(prompts[1], 1)
    mixed = {"return_logprob": [True, False, True], "logprob_start_len": [0, -1, 0]}
    replies += server.generate([prompts[1], prompts[2], prompts[0]], 3, mixed)[::2]
    for prompt, reply in zip([prompts[0], prompts[1], prompts[0]], replies, strict=True):
        served = torch.tensor(
            [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
        )
        expected = host_scores(model, prompt)
        of_settings = (expected - host_scores(tiny.plain(source), prompt)).square().mean()
        assert of_settings > 1e-4
        assert (served - expected).square().mean() < of_settings / 10


def test_answers_are_those_of_the_transformers_host(server, saved, monkeypatch):
    """SnapKV chooses by the queries of the server's prefill chunks and of its fused steps."""
    monkeypatch.setattr("kvcache.eviction.store.PREFILL_CHUNK", 256)
    model = accel.load(saved, draft="none")
    for prompt in (random_ids(30), random_ids(700)):
        server.flush()
        reply = server.generate(prompt, 280, LOGPROBS)
        exact = accel.load(saved, kv="exact", evict="none", scan="none", draft="none")
        # A server fits the scan's basis to the whole prompt, whatever its chunks.
        cuts = () if runtime_of(model).scan else range(256, len(prompt), 256)
        assert_agrees(model, exact, prompt, reply, cuts)


def test_bad_requests_get_a_400_and_harm_no_other(server):
    prompt = random_ids(50)
    expected = server.generate(prompt, 100)["output_ids"]
    server.flush()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate, prompt, 100)
        for route, body, cause in REFUSED:
            response = server.http.post(route, json=body)
            assert response.status_code == 400, (body, response.text)
            assert cause in response.text
    assert running.result()["output_ids"] == expected


def test_embeddings_and_ids_may_arrive_together(source, tmp_path):
    plain, prompts = tiny.plain(source), [random_ids(40 + n) for n in range(8)]
    flags = "--kv exact -- --max-total-tokens 8192 --disable-radix-cache"

    def ask(prompt):
        if len(prompt) % 2:
            return server.generate(prompt, 5)
        embeddings = plain.get_input_embeddings()(torch.tensor(prompt)).tolist()
        return server.generate(None, 5, {"input_embeds": embeddings})

    with (
        servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = [reply["output_ids"] for reply in pool.map(ask, prompts)]
        for row, cause in (([0.1] * 3, f"rows of {HIDDEN}"), ([1e38] * HIDDEN, "must be finite")):
            response = server.http.post("/generate", json={"input_embeds": [row]})
            assert response.status_code == 400 and cause in response.text
    assert replies == [greedy(plain, prompt, 5) for prompt in prompts]


def test_padded_drafts_stay_within_gpt2s_positions(checkpoint, tmp_path):
    source, prompt = checkpoint("gpt2"), random_ids(1010)
    expected, env = (
        greedy(tiny.plain(source), prompt, 12),
        servers.with_plugin(tmp_path, "scripted_plugin"),
    )
    flags = "--draft lookup --pool-gb 0.02"
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path, env) as server:
        reply = server.generate(prompt, 12, custom_params={"script": expected[:4], "pads": True})
    assert reply["output_ids"] == expected
