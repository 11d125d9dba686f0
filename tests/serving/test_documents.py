"""Documents in a real server."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

import accel
from accel.config.documents import SEPARATOR
from tests import tiny
from tests.documents.models import with_random_adapters
from tests.serving import card, servers
from tests.serving.agreement import LOGPROBS, greedy

pytestmark = servers.needs_sglang
START, QUESTION, TOKENS = "Read these notes.\n" + "-" * 46, "So which of them is it?", 12


def document(seed, length=128):
    """A byte is a token, so whole pages are easy to fill."""
    return "".join(f"{seed * n * n % 97:02}, " for n in range(length))[:length]


def ids_of(*texts):
    return tiny.tokenizer()("".join(texts)).input_ids


def ask(server, documents, tokens=TOKENS, question=QUESTION, **extra):
    body = servers.request(None, tokens, LOGPROBS | extra)
    body |= {"text": SEPARATOR.join((START, *documents, question))}
    response = server.http.post("/generate", json=body)
    assert response.is_success, response.text
    return response.json()


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def distance(reply, model, documents, folder):
    """The largest difference from the transformers host's log-probabilities."""
    parts = [torch.tensor(ids_of(text)) for text in (START, *documents)]
    cache, asked = accel.DocumentCache(model, folder).compose(parts), ids_of(QUESTION)
    ids = torch.tensor([asked + reply["output_ids"][:-1]])
    host = tiny.forward(model, ids, cache)[0, len(asked) - 1 :].log_softmax(1)
    served = torch.tensor(
        [[x[:2] for x in step] for step in reply["meta_info"]["output_top_logprobs"]]
    )
    return float((host.gather(1, served[..., 1].long()) - served[..., 0]).abs().max())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    sizes = {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 4096}
    base = tiny.save(tiny.model("qwen3", rope_parameters=None, **sizes), folder / "base")
    with_random_adapters(base, folder / "attuned", "attuner")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = f"--document-dir {folder / 'stored'} --max-total-tokens 3072"
    with servers.running((*servers.ACCEL_SERVE, folder / "attuned"), flags, folder) as server:
        yield server


def test_documents_are_reused_in_any_order_as_in_python(server, folder, tmp_path):
    model, (a, b, c) = accel.load(folder / "attuned"), map(document, (1, 2, 3))
    for order, expected in (([a, b], 0), ([b, a], 320), ([b, a], 320), ([c, a, a], 320)):
        reply = ask(server, order)
        assert cached(reply) == expected
        assert reply["meta_info"]["prompt_tokens"] == len(ids_of(START, *order, QUESTION))
        assert distance(reply, model, order, tmp_path) < 2e-3
    assert distance(reply, accel.load(folder / "base"), order, tmp_path) > 0.05


def test_a_plain_request_never_gets_a_joined_prefix_or_the_adapters(server, folder):
    documents = [document(4), document(5)]
    ask(server, documents)
    prompt = ids_of(START, *documents, QUESTION)
    expected = greedy(tiny.plain(folder / "base"), prompt, 60)
    with ThreadPoolExecutor() as pool:
        joined = [pool.submit(ask, server, documents, 60) for _ in range(2)]
        reply = server.generate(prompt, 60)
    assert reply["output_ids"] == expected and cached(reply) <= len(START)
    alone = ask(server, documents, 60)["output_ids"]
    assert all(own.result()["output_ids"] == alone != expected for own in joined)
    forged = servers.request(prompt, 1, {"extra_key": "accel-documents:64,192,320:"})
    assert server.http.post("/generate", json=forged).status_code == 400


def test_a_salt_keeps_tenants_apart(server):
    documents = [document(6), document(7)]
    counts = [cached(ask(server, documents, cache_salt=salt)) for salt in ("a", "b")]
    assert counts == [0, 0] and cached(ask(server, documents[::-1], cache_salt="a")) == 320


def test_a_chat_counts_its_documents_as_cached(server):
    def chat(*documents):
        content = SEPARATOR.join(("", *documents, QUESTION))
        body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 2}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]

    a, b = document(8, 150), document(9, 211)
    chat(a, b)
    assert chat(b, a)["prompt_tokens_details"]["cached_tokens"] == (6 + 361) // 64 * 64


def test_a_chats_turns_are_never_a_document(server, folder):
    first, turns, later = document(14), "Which?<end>This one.<end>", document(15)
    expected = ask(server, [first], question=turns + later + QUESTION)["output_ids"]
    stored = set((folder / "stored").iterdir())
    assert ask(server, [first, turns, later])["output_ids"] == expected
    assert set((folder / "stored").iterdir()) == stored


def test_odd_prompts_get_an_answer_or_a_reason(server, folder):
    short = ask(server, ["a", "", "b"])
    assert short["meta_info"]["prompt_tokens"] == len(START + "ab" + QUESTION)
    one = ask(server, [])["output_ids"]
    assert one == greedy(tiny.plain(folder / "base"), ids_of(START, QUESTION), TOKENS)
    for text, extra, reason in (
        (f"a{SEPARATOR}b{SEPARATOR}", {}, "nothing follows"),
        (
            f"a{SEPARATOR}b{SEPARATOR}c",
            {"return_logprob": True, "logprob_start_len": 0},
            "logprobs",
        ),
    ):
        response = server.http.post(
            "/generate", json=servers.request(None, 1, extra) | {"text": text}
        )
        assert response.status_code == 400 and reason in response.text


def test_a_full_pool_and_dropped_clients_leak_nothing(server, folder, tmp_path):
    orders = [[document(seed, 1152), document(seed + 1, 640)] for seed in (10, 11, 12, 13)]
    with pytest.raises(httpx.TimeoutException):
        text = SEPARATOR.join((START, document(20, 2000), QUESTION))
        server.http.post(
            "/generate", json=servers.request(None, 500) | {"text": text}, timeout=0.02
        )
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda order: ask(server, order, 30), orders))
    model = accel.load(folder / "attuned")
    assert all(
        distance(x, model, order, tmp_path) < 5e-3 for x, order in zip(replies, orders, strict=True)
    )
    server.flush()
    assert server.load()["num_used_tokens"] == 0 and "read as one prompt" not in server.log


@pytest.mark.parametrize("more", ["--draft ngram", "--tp-size 2"])
def test_packed_pages_take_documents_across_restarts(folder, tmp_path, more):
    command, order = (*servers.ACCEL_SERVE, folder / "attuned"), [document(1), document(2, 192)]
    flags = f"--kv int8 --document-dir {tmp_path / 'stored'} --max-total-tokens 2048 {more}"
    for own, expected in ((order, 0), (order[::-1], 384))[: 1 + more.startswith("--draft")]:
        with servers.running(command, flags, tmp_path) as server:
            assert cached(reply := ask(server, own)) == expected
            assert cached(ask(server, own[::-1])) == 384
        assert distance(reply, accel.load(folder / "attuned"), own, tmp_path / "host") < 0.15
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "stored").iterdir())


def test_a_gpus_graphs_follow_each_requests_adapters(folder, tmp_path):
    order = [document(1, 64)]
    flags = (
        f"--document-dir {tmp_path / 'stored'} --cuda-graph-bs-decode 2 --cuda-graph-bs-prefill 32"
    )
    with card.serving(folder / "attuned", flags, tmp_path) as server, server.passes() as passes:
        reply, plain = ask(server, order, 4), server.generate(prompt := ids_of(QUESTION), 4)
    assert all(x.replays for x in passes if x.mode == "DECODE")
    assert distance(reply, accel.load(folder / "attuned"), order, tmp_path / "host") < 0.1
    assert plain["output_ids"] == greedy(tiny.plain(folder / "base"), prompt, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--documents attuner", "needs a folder for documents"),
        ("--document-dir d --disable-radix-cache", "does not go with --disable-radix-cache"),
        ("--document-dir d --documents none --evict window", "do not go with eviction"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(folder, tmp_path, flags, message):
    command = [*servers.ACCEL_SERVE, folder / "attuned", *flags.split()]
    ran = subprocess.run(
        command,
        env=servers.environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ran.returncode and message in ran.stderr
