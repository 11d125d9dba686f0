"""SGLang's own EAGLE, EAGLE-3 and MTP as chains, over our pool."""

import pytest
import torch

import accel
from tests import tiny, zoo
from tests.serving import adapters, eagles, servers, stock_checks, stress
from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, random_ids
from tests.serving.stock_checks import flags

pytestmark = [servers.needs_sglang, pytest.mark.filterwarnings("ignore:.* ruins this model")]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return eagles.llama(tmp_path_factory.mktemp("steady"))


@pytest.fixture(scope="module")
def eagle3(target):
    return eagles.Eagle3(target)


@pytest.fixture(scope="module")
def eagle3_flags(eagle3, tmp_path_factory):
    return flags("EAGLE3", eagle3.save(tmp_path_factory.mktemp("eagle3")))


@pytest.fixture(scope="module")
def server(target, eagle3_flags, tmp_path_factory):
    """For a Llama, SGLang by itself would draft a tree."""
    line, folder = f"--pool-gb 0.02 -- {eagle3_flags}", tmp_path_factory.mktemp("served")
    with servers.running((*servers.ACCEL_SERVE, target), line, folder) as server:
        yield server


def test_eagle3_gives_transformers_tokens_in_the_rounds_of_its_reference(server, eagle3):
    stock_checks.assert_exact(server, eagle3)


@pytest.mark.parametrize("sampling", stock_checks.SAMPLINGS, ids=str)
def test_at_a_temperature_the_tokens_have_the_targets_distribution(server, eagle3, sampling):
    stock_checks.assert_samples(server, eagle3.target, 0.3, sampling)


def test_a_seed_gives_the_text_of_plain_decoding(server):
    stock_checks.assert_seeds_hold(server)


def test_the_drafters_kv_counts_in_the_pools_bytes(server):
    stock_checks.assert_within_budget(server, 2e7, 4 * 2 * 2 * 32 * 4, 2 * 4 * 32 * 4)


def test_penalties_and_grammars_see_only_accepted_tokens(server, eagle3):
    prompt = random_ids(20)
    answer = server.generate(prompt, 100, presence_penalty=2)["output_ids"]
    logits = eagle3.target(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    for step in range(1, 100):
        logits[step, list(set(answer[:step]))] -= 2
    assert logits.argmax(1).tolist() == answer
    reply = server.generate(prompt, 40, regex="[a-m]{30}", ignore_eos=False)
    assert len(reply["text"]) == 30
    assert set(reply["text"]) <= set("abcdefghijklm")


def test_a_block_may_pass_the_end_of_the_context(server, eagle3):
    prompt = random_ids(1000)
    answer = server.generate(prompt, 20)["output_ids"]
    assert answer == greedy(eagle3.target, prompt, 20)


def test_eagle_borrows_a_packed_head_over_int2_pages(target, tmp_path):
    options = {"head": "archead", "weights": "rrq", "kv": "int2", "recent": 8}
    bundle = accel.compress(target, tmp_path / "bundle", **options)
    drafter = eagles.Eagle(target).save(tmp_path / "eagle")
    line = f"--pool-gb 0.01 -- {flags('EAGLE', drafter)} --speculative-num-draft-tokens 32"
    packed, exact = accel.load(bundle), accel.load(bundle, kv="exact")
    with servers.running((*servers.ACCEL_SERVE, bundle), line, tmp_path) as server:
        stock_checks.assert_packed(server, packed, exact)
        ids = tiny.ids(1, 150)
        scored = server.generate(ids[0].tolist(), 5, LOGPROBS | {"logprob_start_len": 100})
    served = torch.tensor([entry[0] for entry in scored["meta_info"]["input_token_logprobs"][1:]])
    host, dense = (
        tiny.decoded_logits(model, ids, 100)[0, :-1].log_softmax(1).gather(1, ids[0, 101:, None])
        for model in (packed, exact)
    )
    assert (served - host[:, 0]).square().mean() < (dense - host).square().mean() / 10


@pytest.mark.exhaustive
def test_eagle_samples_on_the_cpu_platform_without_an_option(target, tmp_path):
    drafter, env = eagles.Eagle(target), servers.environment(SGLANG_PLATFORM="accel")
    line = f"{flags('EAGLE', drafter.save(tmp_path / 'eagle'))} --speculative-num-steps 1"
    line += " --dtype float32 --max-total-tokens 4096"
    with servers.running((*servers.LAUNCH_SERVER, target), line, tmp_path, env) as server:
        stock_checks.assert_exact(server, drafter, steps=1)
        stock_checks.assert_samples(server, drafter.target, 0.3, {"top_p": 0.7})


@pytest.mark.exhaustive
def test_two_ranks_draft_and_sample_alike(target, eagle3, eagle3_flags, tmp_path):
    line = f"--pool-gb 0.02 -- {eagle3_flags} --tp-size 2"
    with servers.running((*servers.ACCEL_SERVE, target), line, tmp_path) as server:
        stock_checks.assert_exact(server, eagle3)
        stock_checks.assert_seeds_hold(server)


@pytest.mark.exhaustive
def test_retracted_requests_resume_with_their_drafter(target, eagle3, eagle3_flags, tmp_path):
    line = f"{eagle3_flags} --max-total-tokens 768 --max-running-requests 6"
    line += " --schedule-conservativeness 0.1"
    prompts = [random_ids(20) for _ in range(6)]
    with servers.running((*servers.ACCEL_SERVE, target), line, tmp_path) as server:
        replies = server.generate(prompts, 200, **stress.ENDLESS)
        server.flush()
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert stock_checks.tokens_per_round(replies) > 1.5
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = eagle3.target(torch.tensor([prompt + reply["output_ids"]])).logits[0]
        logits[:, tiny.END] = -100
        assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == reply["output_ids"]


@pytest.mark.parametrize(
    ("kind", "kv"),
    [
        ("deepseek_v3", "int4"),
        pytest.param("qwen3_5_text", "exact", marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v3", "exact", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_text", "int2", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:int2 without calibration")
def test_a_checkpoints_prediction_heads_draft(tmp_path, kind, kv):
    heads = eagles.PredictionHead(kind, folder := tmp_path / "model")
    options = "" if kv == "exact" else f"--kv {kv} --recent 8"
    line = f"{options} --pool-gb 0.03 {flags('NEXTN')} --max-running-requests 4"
    with servers.running((*servers.ACCEL_SERVE, folder), line, tmp_path) as server:
        if kv == "exact":
            stock_checks.assert_exact(server, heads)
            stock_checks.assert_seeds_hold(server)
        else:
            packed = accel.load(folder, kv=kv, recent=8)
            stock_checks.assert_packed(server, packed, accel.load(folder))


@pytest.mark.exhaustive
def test_eagle3_drafts_for_a_model_with_windows_and_sinks(tmp_path):
    built = eagles.steady(zoo.model("gpt_oss", tie_word_embeddings=False))
    drafter = eagles.Eagle3(folder := tiny.save(built, tmp_path / "model"))
    line = f"{flags('EAGLE3', drafter.save(tmp_path / 'eagle3'))} --max-total-tokens 4096"
    with servers.running((*servers.ACCEL_SERVE, folder), line, tmp_path) as server:
        stock_checks.assert_exact(server, drafter)
        assert "sliding-window layers hold" in server.log


@pytest.mark.exhaustive
def test_eagle3s_blocks_scan_the_keys_that_single_steps_do(target, eagle3_flags, tmp_path):
    scan = {"scan": "fathom", "scan_bits": 40, "scan_keys": 128, "scan_from": 300}
    line = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in scan.items())
    line += f" {eagle3_flags} --chunked-prefill-size 1024 --max-total-tokens 4096"
    prompts = [random_ids(length) for length in (270, 700)]
    with servers.running((*servers.ACCEL_SERVE, target), line, tmp_path) as server:
        replies = server.generate(prompts, 70, LOGPROBS)
        assert "scanning by" in server.log
    assert stock_checks.tokens_per_round(replies) > 1.5
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_agrees(accel.load(target, **scan), accel.load(target), prompt, reply)


@pytest.mark.exhaustive
def test_eagle_drafts_for_each_adapter_of_a_batch(target, tmp_path):
    folders, prompt = adapters.save_all(target, tmp_path), random_ids(70)
    line = f"--pool-gb 0.02 {flags('EAGLE', eagles.Eagle(target).save(tmp_path / 'eagle'))}"
    line += f" --max-device-loras 4 {adapters.flags(folders)}"
    with servers.running((*servers.ACCEL_SERVE, target), line, tmp_path) as server:
        replies = server.generate([prompt] * len(folders), 40, {"lora_path": list(folders)})
    expected = [greedy(adapters.plain(target, own), prompt, 40) for own in folders.values()]
    assert [reply["output_ids"] for reply in replies] == expected
    assert len(set(map(tuple, expected))) > 1
    assert stock_checks.tokens_per_round(replies) > 1.3
