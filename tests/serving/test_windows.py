"""Sliding-window hybrids together with drafts, the scan, several ranks and CUDA graphs."""

import pytest

import accel
from tests import tiny, zoo
from tests.serving import card, servers
from tests.serving.agreement import (
    LOGPROBS,
    assert_agrees,
    assert_trees_change_nothing,
    greedy,
    random_ids,
)

pytestmark = servers.needs_sglang
SCAN = {"scan": "fathom", "scan_bits": 40, "scan_keys": 128, "scan_from": 300}


def test_drafts_and_the_scan_leave_the_windows_right(tmp_path):
    source = tiny.save(zoo.model("gemma3_text", head_dim=32), tmp_path / "model")
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SCAN.items())
    flags += " --draft lookup --max-total-tokens 4096 --max-running-requests 2"
    models, short, long = (
        (accel.load(source, **SCAN), accel.load(source)),
        *map(random_ids, (40, 500)),
    )
    expected = greedy(models[1], short, 200)
    wrong = [token if index % 9 else 0 for index, token in enumerate(expected)]
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path, env) as server:
        drafted = server.generate(short, 200, custom_params={"script": wrong})
        scanned = server.generate(long, 70, LOGPROBS)
        assert_trees_change_nothing(server, [short, long], 100)
    assert drafted["output_ids"] == expected
    assert drafted["meta_info"]["spec_verify_ct"] < 40
    assert_agrees(*models, long, scanned)


def test_no_request_waits_for_ever_in_a_small_pool(tmp_path):
    source = tiny.save(zoo.model("gemma3_text", sliding_window=512), tmp_path / "model")
    flags, plain = "--max-total-tokens 1024 --swa-full-tokens-ratio 0.05", tiny.plain(source)
    with servers.running((*servers.ACCEL_SERVE, source), flags, tmp_path) as server:
        for prompt in map(random_ids, (400, 896)):
            for _ in range(2):
                assert server.generate(prompt, 60)["output_ids"] == greedy(plain, prompt, 60)
        refusal = server.http.post("/generate", json=servers.request(random_ids(897), 1))
    assert refusal.status_code == 400 and "896" in refusal.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["gemma4_text", "gpt_oss"])
def test_two_ranks_take_their_heads_of_a_bundle(tmp_path, kind):
    source = tiny.save(zoo.model(kind), tmp_path / "model")
    bundle = accel.compress(source, tmp_path / "bundle", kv="int4", recent=8)
    models, prompt = (accel.load(bundle), accel.load(source)), random_ids(200)
    flags = "--max-total-tokens 4096 --tp-size 2"
    with servers.running((*servers.ACCEL_SERVE, bundle), flags, tmp_path) as server:
        assert_agrees(*models, prompt, server.generate(prompt, 40, LOGPROBS))


@pytest.mark.filterwarnings("ignore:.*poor answers")
def test_graphs_follow_the_window_pages_and_shared_layers(tmp_path):
    sizes = {"head_dim": 32, "global_head_dim": 64, "num_attention_heads": 2}
    heads = {"num_key_value_heads": 1, "num_global_key_value_heads": 1}
    source = tiny.save(zoo.model("gemma4_text", **sizes, **heads), tmp_path / "model")
    models = accel.load(source, kv="int2", recent=4), accel.load(source)
    prompts = [random_ids(n) for n in (62, 30)]
    with (
        card.serving(source, "--kv int2 --recent 4", tmp_path) as server,
        server.passes() as passes,
    ):
        replies = server.generate(prompts, 8, LOGPROBS)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_agrees(*models, prompt, reply)
    steps = [x for x in passes if x.mode == "DECODE"]
    assert steps and all(len(x.replays) == 1 and not x.syncs for x in steps)
