"""Eviction in real servers, on tiny random models."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.errors import AccelError
from accel.probe.model_spec import AttentionSpec, ModelSpec
from accel.resolve import resolve
from accel.sglang.features import eviction
from accel.sglang.plan import Plan
from tests import tiny, zoo
from tests.serving import card, servers
from tests.serving.agreement import (
    LOGPROBS,
    assert_trees_change_nothing,
    divergence,
    greedy,
    host_logprobs,
    random_ids,
)

pytestmark = servers.needs_sglang
POOL, BUDGET = 4096, 256


def bundle_of(folder, name, evict, **options):
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 256}
    base = tiny.save(tiny.model(name, max_position_embeddings=8192, **shape), folder / "base")
    return accel.compress(base, folder / "bundle", evict=evict, train_tokens=2048, **options)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evicting")
    return bundle_of(folder, "llama", "kvpop-delayed", kv_budget=BUDGET, recent=64)


@pytest.fixture(scope="module")
def model(bundle):
    return accel.load(bundle)


@pytest.fixture(scope="module")
def server(bundle):
    flags = f"-- --max-total-tokens {POOL} --decode-log-interval 1"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, bundle.parent) as server:
        yield server


def assert_all_pages_are_back(server):
    """SGLang checks its own accounts when it flushes, and stops if a page is lost or free twice."""
    server.flush()
    assert server.load()["num_used_tokens"] == 0


@pytest.mark.parametrize(("prompt_tokens", "tokens"), [(30, 400), (1500, 150), (6000, 70)])
def test_it_writes_what_the_transformers_host_does(server, model, prompt_tokens, tokens):
    """The last prompt is longer than the whole pool."""
    prompt = random_ids(prompt_tokens)
    assert server.generate(prompt, tokens)["output_ids"] == greedy(model, prompt, tokens)
    assert_all_pages_are_back(server)


def test_admission_counts_the_budget(server):
    """Without eviction, the pool would run two of these at once."""
    prompts, before = [random_ids(1400 + 10 * n) for n in range(14)], len(server.log)
    replies = server.generate(prompts, 200)
    running = re.findall(r"Decode batch.*#running-req: (\d+)", server.log[before:])
    assert 8 <= max(map(int, running)) <= POOL // (BUDGET + 64)
    assert [len(reply["output_ids"]) for reply in replies] == [200] * 14
    assert "Retract" not in server.log[before:]
    assert_all_pages_are_back(server)


def test_a_shared_prefix_is_used_and_never_damaged(server, model):
    prefix = random_ids(200)
    expected = greedy(model, prefix, 20)
    assert server.generate(prefix, 20)["output_ids"] == expected
    long = server.generate([prefix + random_ids(900) for _ in range(3)], 100)
    assert [reply["meta_info"]["cached_tokens"] for reply in long] == [64] * 3
    again = server.generate(prefix, 20)
    assert (again["meta_info"]["cached_tokens"], again["output_ids"]) == (192, expected)
    assert_all_pages_are_back(server)


def test_an_aborted_request_gives_its_pages_back(server):
    with ThreadPoolExecutor(1) as thread:
        before = len(server.log)
        body = servers.request(random_ids(1000), 7000, {"rid": "doomed"})
        answer = thread.submit(server.http.post, "/generate", json=body)
        servers.wait_until(lambda: "Decode batch" in server.log[before:], 120)
        server.http.post("/abort_request", json={"rid": "doomed"})
        assert len(answer.result().json()["output_ids"]) < 7000
    assert_all_pages_are_back(server)


def test_a_kept_share_grows_with_the_answer(llama, tmp_path):
    """The server rounds `recent` up to a page."""
    flags = f"--evict window --recent 16 --max-total-tokens {POOL}"
    prompt, model = random_ids(30), accel.load(llama, evict="window", recent=64)
    with servers.running((*servers.ACCEL_SERVE, llama), flags, tmp_path) as server:
        assert server.generate(prompt, 800)["output_ids"] == greedy(model, prompt, 800)
        assert_all_pages_are_back(server)


@pytest.mark.parametrize(
    ("kind", "evict"),
    [("gemma4_text", "key-norm"), pytest.param("gpt_oss", "snapkv", marks=pytest.mark.exhaustive)],
)
def test_sliding_windows_stay_whole_beside_layers_that_evict(tmp_path, kind, evict):
    """Gemma 4 also has two head sizes, and layers that read another's pages."""
    folder = tiny.save(zoo.model(kind, max_position_embeddings=4096), tmp_path / kind)
    model, prefix = accel.load(folder, evict=evict, kv_budget=BUDGET, recent=64), random_ids(100)
    flags = f"--evict {evict} --kv-budget {BUDGET} --recent 64 --max-total-tokens 2048"
    with servers.running((*servers.ACCEL_SERVE, folder), flags, tmp_path) as server:
        assert "sliding-window layers hold" in server.log
        for prompts in ([random_ids(2500)], [random_ids(n) for n in (20, 150, 151)]):
            for prompt, reply in zip(prompts, server.generate(prompts, 300), strict=True):
                assert reply["output_ids"] == greedy(model, prompt, 300)
        expected = server.generate(prefix, 20)["output_ids"]
        assert server.generate(prefix + random_ids(900), 80)["meta_info"]["cached_tokens"] == 64
        assert server.generate(prefix, 20)["output_ids"] == expected
        assert_all_pages_are_back(server)


@pytest.mark.exhaustive
def test_retractions_and_mixed_batches_under_the_overlap_scheduler(tmp_path):
    folder = tiny.save(zoo.model("gemma3_text", max_position_embeddings=4096), tmp_path / "model")
    model = accel.load(folder, evict="window", kv_budget=128, recent=64)
    flags = "--evict window --kv-budget 128 --recent 64 --max-total-tokens 2048"
    env = servers.environment(SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL="50")
    flags += " --enable-mixed-chunk --max-running-requests 4"
    with servers.running((*servers.ACCEL_SERVE, folder), flags, tmp_path, env) as server:
        prompts = [random_ids(n) for n in (40, 700, 60, 900, 127, 128, 1200, 50, 63)]
        limits = [150, 64, 30, 200, 65, 1, 100, 260, 66]
        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = list(threads.map(server.generate, prompts, limits))
        assert [len(reply["output_ids"]) for reply in replies] == limits
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        # A prefill, as after a retraction, evicts where its chunks end.
        for prompt, reply, limit in zip(prompts, replies, limits, strict=True):
            if len(prompt) < 128 and not reply["meta_info"]["num_retractions"]:
                assert reply["output_ids"] == greedy(model, prompt, limit)
        assert_all_pages_are_back(server)


def test_on_a_pretended_gpu_requests_evict_together_and_nothing_waits(tmp_path):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny.save(tiny.model("qwen3", **shape), tmp_path / "model")
    model = accel.load(folder, evict="window", kv_budget=128, recent=64)
    prompts = [random_ids(n) for n in (190, 190, 193)]
    with card.serving(folder, "--evict window --kv-budget 128 --recent 64", tmp_path) as server:
        assert not server.http.get("/server_info").json()["disable_overlap_schedule"]
        with server.passes() as passes:
            replies = server.generate(prompts, 6, LOGPROBS)
        assert_all_pages_are_back(server)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = reply["output_ids"]
        served = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        expected = host_logprobs(model, prompt, ids)[range(len(ids)), ids]
        # The server computes in float16.
        assert served == pytest.approx(expected.tolist(), abs=0.02)
    evicting = [x for x in passes if "select_rows" in x.launches]
    assert [x.mode for x in evicting] == ["EXTEND", "DECODE"]
    assert all(x.launches.count("compact_pools") == 2 for x in evicting)
    assert not [name for x in passes for name in x.syncs if re.search(" at (accel|kvcache)/", name)]
    assert not [name for x in passes if x.mode == "DECODE" for name in x.syncs]


def test_the_launcher_refuses_fewer_recent_tokens_than_a_sliding_window():
    def arguments(**options):
        layers = (AttentionSpec(4, 2, 32, window=200), AttentionSpec(4, 2, 32))
        settings = resolve({"evict": "window", **options}, None)
        plan = Plan(True, None, settings, model_spec=ModelSpec("gemma3", 1024, layers))
        return eviction.FEATURES[0].arguments(plan, SimpleNamespace(chunked_prefill_size=64))

    with pytest.raises(AccelError, match="give --accel-recent 200"):
        arguments(recent=192)
    assert arguments(recent=200) == {}
    assert arguments(recent=200, draft="lookup") == {"disable_overlap_schedule": True}


@pytest.mark.parametrize("evict", ["kvzap", "snapkv"])
def test_trees_leave_the_scores_of_their_accepted_paths(tmp_path, evict):
    bundle = bundle_of(tmp_path, "llama", "kvzap", kv="int4", kv_budget=128, recent=64)
    flags = f"--draft ngram --evict {evict} -- --max-total-tokens 2048"
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path, env) as server:
        assert_trees_change_nothing(server, [random_ids(40), random_ids(300)], 300)


def test_two_ranks_with_packed_pages_drafts_and_retractions(tmp_path):
    bundle = bundle_of(tmp_path, "qwen3", "kvzap", kv="int8", kv_budget=192, recent=64)
    packed, whole = accel.load(bundle), accel.load(bundle, evict="none")
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    env |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "20"}
    flags = "--draft lookup -- --tp-size 2 --max-total-tokens 2048"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path, env) as server:
        prompt = random_ids(700)
        script = server.generate(prompt, 150, custom_params={"script": []})["output_ids"]
        script[::7] = [0] * len(script[::7])
        for pads in (False, True):
            drafts = {"script": script, "width": 12, "pads": pads}
            reply = server.generate(prompt, 150, LOGPROBS, custom_params=drafts)
            assert reply["meta_info"]["spec_verify_ct"] < 140
            steps = reply["meta_info"]["output_top_logprobs"]
            served, tokens = (
                torch.tensor([[e[n] for e in step] for step in steps]) for n in (0, 1)
            )
            own, dense = (
                host_logprobs(model, prompt, reply["output_ids"]).gather(1, tokens)
                for model in (packed, whole)
            )
            assert divergence(own, served) < divergence(dense, own) / 10
        decoyed = server.generate(prompt, 15, custom_params={"script": script, "decoys": True})
        assert decoyed["output_ids"] == reply["output_ids"][:15]
        replies = server.generate([random_ids(600) for _ in range(3)], 100)
        assert [len(reply["output_ids"]) for reply in replies] == [100] * 3
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        assert_all_pages_are_back(server)
