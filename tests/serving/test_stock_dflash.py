"""A plain drafter of ours under SGLang's own DFLASH worker, over its pool and over ours."""

import json

import pytest

import accel
from tests import tiny
from tests.serving import servers, stock_checks
from tests.serving.agreement import chat_ids, drafter_rounds, greedy

pytestmark = servers.needs_sglang


@pytest.fixture(scope="module")
def drafter(trained):
    return trained("llama", **stock_checks.PLAIN_DFLASH)


@pytest.fixture(scope="module")
def stock(llama, drafter, tmp_path_factory):
    flags = f"{stock_checks.flags('DFLASH', drafter)} --dtype float32 --max-total-tokens 4096"
    env, folder = servers.environment(SGLANG_PLATFORM="accel"), tmp_path_factory.mktemp("stock")
    with servers.running((*servers.LAUNCH_SERVER, llama), flags, folder, env) as server:
        yield server


def assert_accepted_as_in_the_host(server, llama, drafter):
    prompts = chat_ids()
    for prompt, reply in zip(prompts, server.generate(prompts, 60), strict=True):
        assert reply["output_ids"] == greedy(tiny.plain(llama), prompt, 60)
        rounds = drafter_rounds(llama, drafter, prompt, 60)
        assert reply["meta_info"]["spec_verify_ct"] == rounds
        assert rounds < 55


def test_it_runs_there_and_is_accepted_as_in_the_transformers_host(stock, llama, drafter):
    assert_accepted_as_in_the_host(stock, llama, drafter)


@pytest.mark.parametrize("sampling", stock_checks.SAMPLINGS, ids=str)
def test_at_a_temperature_the_tokens_have_the_targets_distribution(stock, llama, sampling):
    stock_checks.assert_samples(stock, tiny.plain(llama), 0.3, sampling)
    assert "greedy argmax" not in stock.log


def test_a_seed_gives_the_text_of_plain_decoding(stock):
    stock_checks.assert_seeds_hold(stock)


def test_a_request_for_sampling_masks_gets_a_400(stock):
    stock_checks.assert_refuses_masks(stock)


def test_over_int4_pages_it_agrees_with_the_transformers_host(llama, drafter, tmp_path):
    flags = f"--kv int4 --recent 8 --pool-gb 0.01 -- {stock_checks.flags('DFLASH', drafter)}"
    models = (accel.load(llama, kv="int4", recent=8), accel.load(llama))
    shape = json.loads((drafter / "config.json").read_text())
    draft_bytes = shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"] * 8
    with servers.running((*servers.ACCEL_SERVE, llama), flags, tmp_path) as server:
        stock_checks.assert_packed(server, *models, gain=1.05)
        stock_checks.assert_within_budget(server, 1e7, 2 * 2 * 2 * 16, draft_bytes)


@pytest.mark.exhaustive
def test_two_ranks_share_the_tiled_head_over_exact_pages(llama, drafter, tmp_path):
    flags = f"--pool-gb 0.02 -- {stock_checks.flags('DFLASH', drafter)} --tp-size 2"
    with servers.running((*servers.ACCEL_SERVE, llama), flags, tmp_path) as server:
        assert_accepted_as_in_the_host(server, llama, drafter)
        stock_checks.assert_samples(server, tiny.plain(llama), 0.3, {"top_k": 4})
