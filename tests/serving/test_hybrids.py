"""Models with recurrent layers or MLA in real servers, tiny and random."""

import base64
import re

import pytest
import torch
import transformers

import accel
from tests import tiny, zoo
from tests.serving import card, hybrids, launching, servers
from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, host_logprobs, random_ids

pytestmark = servers.needs_sglang
exhaustive = pytest.mark.exhaustive
POOL = "--pool-gb 0.02"
INT4 = f"{POOL} --kv int4 --recent 16"
CHOSEN = {"return_logprob": True}
# The published sizes, on which a format's overhead depends.
FULL_SIZE = {
    "qwen3_5_moe_text": {
        "head_dim": 256,
        "rope_parameters": hybrids.CHANGES["qwen3_5_text"]["rope_parameters"]
        | {"mrope_section": [11, 11, 10]},
    },
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_head_dim": 96},
}
# For the pretended GPU, whose kernels are interpreted.
SHALLOW = {
    "qwen3_5_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 1,
    },
    "deepseek_v3": {"first_k_dense_replace": 2},
}
BFLOAT16_BYTES = {"qwen3_5_moe_text": 2 * 2 * 2 * 256 * 2, "deepseek_v3": 2 * 576 * 2}


def serve(model, flags, folder, env=None):
    return servers.running((*servers.ACCEL_SERVE, model), flags, folder, env)


def on_card(model, flags, env=None):
    """SGLang would round the convolutions' inputs to bfloat16, in a model that is float16."""
    env = (env or servers.environment()) | {"SGLANG_MAMBA_CONV_DTYPE": "float16"}
    return card.serving(model, f"{INT4} {flags}", model, env)


def hosts_of(folder, **options):
    return accel.load(folder, **options), accel.load(folder, kv="exact")


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


@torch.no_grad()
def assert_exact(plain, prompt, reply, **inputs):
    """A random model's tokens alone would hide a slightly wrong state."""
    answer = torch.tensor(reply["output_ids"])
    logits = plain(torch.tensor([prompt + reply["output_ids"]]), **inputs).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1)
    served = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
    assert torch.equal(answer, expected.indices)
    torch.testing.assert_close(served, expected.values, atol=1e-4, rtol=0)


def assert_scored_as_decoded(server, hosts, lengths=(200, 150), start=70):
    prompts = [random_ids(length) for length in lengths]
    replies = server.generate(prompts, 2, CHOSEN | {"logprob_start_len": start})
    for ids, reply in zip(prompts, replies, strict=True):
        served = torch.tensor(
            [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
        )
        tokens = torch.tensor(ids[start + 1 :])[:, None]
        packed, exact = (
            host_logprobs(host, ids[:start], ids[start:])[1:].gather(1, tokens)[:, 0]
            for host in hosts
        )
        assert (served - packed).square().mean() < (exact - packed).square().mean() / 10


@pytest.fixture(scope="module", params=["qwen3_5", "deepseek_v3"])
def exact(request, tmp_path_factory):
    """It cuts prompts into chunks, and retracts a request of a batch at every 25th step."""
    folder = tmp_path_factory.mktemp(request.param)
    if has_vision := request.param == "qwen3_5":
        hybrids.with_vision(folder)
    else:
        hybrids.checkpoint(request.param, folder)
    env = servers.environment(SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL="25")
    with serve(folder, "--max-total-tokens 8192 --chunked-prefill-size 128", folder, env) as server:
        server.folder, server.plain, server.has_vision = folder, tiny.plain(folder), has_vision
        yield server


def test_batches_chunks_and_retractions_give_transformers_tokens(exact):
    prompts = [random_ids(length) for length in (300, 1, 128, 70)]
    replies = exact.generate(prompts, 80, CHOSEN)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_exact(exact.plain, prompt, reply)


def test_a_prefix_resumes_from_a_prompt_or_an_answer_until_a_flush(exact):
    """A recurrent state is kept at a prompt's last whole page, and then at the 256th token."""
    prompt = random_ids(230)

    def answer(ids, tokens, hit):
        reply = exact.generate(ids, tokens, CHOSEN)
        assert cached(reply) == hit
        assert_exact(exact.plain, ids, reply)
        return reply["output_ids"]

    answer(prompt, 5, 0)
    sequel = prompt + answer(prompt, 40, 192)
    answer(sequel, 10, 256)
    exact.flush()
    assert exact.load()["num_used_tokens"] == 0
    answer(sequel, 10, 0)


def test_a_cpu_holds_states_for_a_few_requests_and_admits_no_more(exact):
    if not exact.has_vision:
        pytest.skip("this model has no recurrent layers")
    assert re.search(r"accel: 80 recurrent states .* for 16 requests", exact.log)
    assert "8192 tokens and 16 requests" in exact.log


def test_an_image_is_read_as_in_transformers(exact):
    if not exact.has_vision:
        pytest.skip("this model has no vision tower")
    colour, text = [250, 30, 120], random_ids(40)
    image = base64.b64encode(b"P6 64 64 255 " + bytes(colour) * 64 * 64).decode()
    ids = [hybrids.VISION_START, hybrids.IMAGE, hybrids.VISION_END, *text]
    reply = exact.generate(ids, 10, CHOSEN | {"image_data": f"data:image/ppm;base64,{image}"})
    ids[1:2] = [hybrids.IMAGE] * 4
    kinds = torch.tensor([ids + reply["output_ids"]]) == hybrids.IMAGE
    pixels = (torch.tensor(colour) / 127.5 - 1).repeat_interleave(2 * 16 * 16).expand(16, -1)
    inputs = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": kinds.int()}
    whole = transformers.AutoModelForImageTextToText.from_pretrained(exact.folder, dtype="float32")
    assert_exact(whole, ids, reply, pixel_values=pixels, **inputs)


@pytest.fixture(scope="module", params=FULL_SIZE)
def packed(request, tmp_path_factory):
    """A calibrated INT4 bundle. Its requests may dictate their drafts."""
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    base = hybrids.checkpoint(kind, folder / "base", **FULL_SIZE[kind])
    (text := folder / "text.txt").write_text("".join(map(chr, torch.randint(32, 127, (2000,)))))
    bundle = accel.compress(base, folder / "bundle", kv="int4", recent=16, data=text)
    env = servers.with_plugin(folder, "scripted_plugin")
    with serve(bundle, f"{POOL} --draft lookup --chunked-prefill-size 256", folder, env) as server:
        server.kind, server.hosts = kind, hosts_of(bundle)
        yield server


def assert_same_up_to_a_tie(reply, tokens, rounds):
    """A stock product's last bit depends on the block's width, and may tip a code of a page.

    That moves a log-probability by about 0.001, so only such a tie may end the agreement.
    """
    meta = reply["meta_info"]
    for own, token, top in zip(
        reply["output_ids"], tokens, meta["output_top_logprobs"], strict=True
    ):
        if own != token:
            assert top[1][1] == token and top[0][0] - top[1][0] < 0.003
            return
    assert meta["spec_verify_ct"] == rounds


@pytest.fixture(autouse=True)
def empty_cache(request):
    """Every test draws the same random prompts."""
    for name in {"exact", "packed"} & set(request.fixturenames):
        request.getfixturevalue(name).flush()


def test_int4_holds_three_times_the_tokens_of_bfloat16(packed):
    held, tokens = map(int, re.search(r"pool of (\d+) bytes for (\d+) tokens", packed.log).groups())
    assert packed.load()["max_total_num_tokens"] == tokens
    assert tokens >= 3 * held / BFLOAT16_BYTES[packed.kind]
    if packed.kind != "deepseek_v3":
        states = int(re.search(r"recurrent states take (\d+) bytes", packed.log)[1])
        assert 0.8 * held < states < 0.91 * held


def test_a_bundle_agrees_with_the_transformers_host_in_chunks_and_after_a_hit(packed):
    prompt = random_ids(400)
    for hit in (0, 384):
        reply = packed.generate(prompt, 30, LOGPROBS)
        assert cached(reply) == hit
        assert_agrees(*packed.hosts, prompt, reply, [256])


def test_a_prompt_is_scored_as_decoding_would_and_leaves_a_good_prefix(packed):
    assert_scored_as_decoded(packed, packed.hosts, (140, 100))
    # Its only checkpoint is made in the first chunk, while it is kept out of the radix cache.
    packed.generate(prompt := random_ids(300), 2, CHOSEN | {"logprob_start_len": 260})
    reply = packed.generate(prompt, 20, LOGPROBS)
    assert cached(reply) == 256
    assert_agrees(*packed.hosts, prompt, reply)


@pytest.mark.parametrize("pads", [False, True])
def test_rejected_drafts_leave_no_trace_in_a_state_or_its_checkpoint(packed, pads):
    prompts = [random_ids(length) for length in (254, 30)]
    plain = packed.generate(prompts, 50, custom_params={"script": []})
    packed.flush()
    body = servers.request(prompts, 50, LOGPROBS)
    scripts = ([x ^ (n % 9 == 0) for n, x in enumerate(reply["output_ids"])] for reply in plain)
    body["sampling_params"] = [
        body["sampling_params"] | {"custom_params": {"script": script, "pads": pads}}
        for script in scripts
    ]
    replies = packed.http.post("/generate", json=body).json()
    assert min(reply["meta_info"]["spec_verify_ct"] for reply in replies) == 6
    for prompt, reply, expected in zip(prompts, replies, plain, strict=True):
        assert_same_up_to_a_tie(reply, expected["output_ids"], rounds=6)
        assert_agrees(*packed.hosts, prompt, reply)
    # The 256th token lay inside an accepted block. The host prefills all cached rows, and the
    # server has decoded the last ones, so a longer stretch of those would differ by itself.
    sequel = prompts[0] + replies[0]["output_ids"]
    reply = packed.generate(sequel, 30, LOGPROBS)
    assert cached(reply) == 256
    assert_agrees(*packed.hosts, sequel, reply)


@exhaustive
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, "") for kind in ("qwen3_next", "nemotron_h", "granitemoehybrid", "falcon_h1")),
        *((kind, "") for kind in ("lfm2", "lfm2_moe", "deepseek_v2", "glm4_moe_lite")),
        *((kind, "--tp 2") for kind in ("qwen3_5_text", "deepseek_v3")),
    ],
)
def test_other_families_and_two_ranks_agree_with_the_transformers_host(tmp_path, kind, flags):
    hosts = hosts_of(hybrids.checkpoint(kind, tmp_path), kv="int4", recent=16)
    prompts = [random_ids(length) for length in (270, 9)]
    with serve(tmp_path, f"{INT4} {flags}", tmp_path) as server:
        replies = server.generate(prompts, 30, LOGPROBS)
        again = server.generate(prompts[0], 30, LOGPROBS)
        assert_scored_as_decoded(server, hosts)
    assert cached(again) == (0 if kind.startswith("lfm2") else 256)
    for prompt, reply in zip([*prompts, prompts[0]], [*replies, again], strict=True):
        assert_agrees(*hosts, prompt, reply)


@exhaustive
def test_the_scan_runs_between_recurrent_layers(tmp_path):
    options = {"scan": "fathom", "scan_bits": 40, "scan_keys": 128, "scan_from": 300}
    hosts = hosts_of(hybrids.checkpoint("qwen3_5_text", tmp_path), **options)
    hosts = (hosts[0], accel.load(tmp_path))
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    with serve(tmp_path, f"{POOL} {flags}", tmp_path) as server:
        assert_agrees(*hosts, prompt := random_ids(700), server.generate(prompt, 40, LOGPROBS))
        assert_scored_as_decoded(server, hosts, (700,), 600)


@exhaustive
def test_latents_are_evicted_as_in_the_transformers_host(tmp_path):
    base = hybrids.checkpoint("deepseek_v3", tmp_path / "base")
    options = {"evict": "kvzap", "kv_budget": 128, "recent": 64, "train_tokens": 2048}
    bundle, prompt = accel.compress(base, tmp_path / "bundle", **options), random_ids(400)
    with serve(bundle, POOL, tmp_path) as server:
        reply = server.generate(prompt, 40, LOGPROBS)
    assert_agrees(accel.load(bundle), accel.load(base), prompt, reply)


@exhaustive
@pytest.mark.parametrize("kind", SHALLOW)
def test_the_cuda_branches_replay_graphs_around_our_pool(tmp_path, kind):
    """The first prompt is too long for a graph. The others fill one with padding."""
    hosts = hosts_of(hybrids.checkpoint(kind, tmp_path, **SHALLOW[kind]), kv="int4", recent=16)
    first = random_ids(140)
    prompts = [first + random_ids(9), random_ids(40), random_ids(30)]
    with on_card(tmp_path, "") as server:
        with server.passes() as passes:
            replies = [server.generate(first, 6, LOGPROBS), *server.generate(prompts, 6, LOGPROBS)]
        assert_scored_as_decoded(server, hosts, (100,))
    assert cached(replies[1]) == 128
    for prompt, reply in zip([first, *prompts], replies, strict=True):
        assert_agrees(*hosts, prompt, reply)
    assert not passes[0].replays and all(x.replays for x in passes[1:])
    assert not [name for x in passes for name in x.syncs if " at accel/" in name]


@exhaustive
def test_sglangs_cuda_kernels_commit_the_accepted_tokens_at_every_width(tmp_path):
    kind = "qwen3_5_text"
    hosts = hosts_of(hybrids.checkpoint(kind, tmp_path, **SHALLOW[kind]), kv="int4", recent=16)
    prompt, env = random_ids(58), servers.with_plugin(tmp_path, "scripted_plugin")
    script = [x ^ (n == 3) for n, x in enumerate(greedy(hosts[0], prompt, 12))]
    flags = "--draft lookup --speculative-num-draft-tokens 4 --mamba-track-interval 64"
    flags += " --cuda-graph-bs-decode 2 --disable-prefill-cuda-graph"
    with on_card(tmp_path, flags, env) as server:
        for width, most_rounds in ((0, 11), (1, 7), (3, 6)):
            drafts = {"script": script, "width": width}
            with server.passes() as passes:
                reply = server.generate(prompt, 12, LOGPROBS, custom_params=drafts)
                sequel = prompt + reply["output_ids"]
                resumed = server.generate(sequel, 3, LOGPROBS)
            assert reply["meta_info"]["spec_verify_ct"] <= most_rounds and cached(resumed) == 64
            assert_agrees(*hosts, prompt, reply)
            assert_agrees(*hosts, sequel, resumed)
            assert all(x.replays and not x.syncs for x in passes if x.mode == "DECODE")


REFUSALS = {
    "QWEN --accel-evict window --accel-kv-budget 256": "evict does not go with recurrent layers",
    "QWEN --accel-kv int4 --mamba-radix-cache-strategy no_buffer": "add --disable-radix-cache",
    "QWEN --accel-kv int4 --linear-attn-backend flashinfer": "add --disable-radix-cache",
    "QWEN --accel-kv int4 --enable-linear-replayssm": "do not go with --enable-linear-replayssm",
    "KIMI --accel-kv int4": "the recurrent layers of kimi_linear",
    "EXPERTS --accel-kv int4": "Nemotron-H's experts only on a GPU",
    "DEEPSEEK --accel-scan fathom": "latent",
    "INDEXED --accel-kv int4": "sparse indexer",
}


def test_the_launcher_refuses_by_name_and_turns_off_what_cannot_work(tmp_path):
    kinds = {"QWEN": "qwen3_5_text", "KIMI": "kimi_linear", "LFM": "lfm2"}
    kinds |= {"DEEPSEEK": "deepseek_v3", "INDEXED": "deepseek_v32"}
    models = {word: hybrids.checkpoint(kind, tmp_path / kind) for word, kind in kinds.items()}
    models["EXPERTS"] = tiny.save(zoo.model("nemotron_h"), tmp_path / "experts")
    lines = {line: line for line in REFUSALS} | {"lfm": "LFM --accel-kv int4"}
    found = launching.outcomes(lines, models, tmp_path)
    for line, message in REFUSALS.items():
        assert message in found[line]["error"], line
    assert found["lfm"]["settings"]["disable_radix_cache"]
