"""What the launcher refuses, and that it does nothing unless it is asked."""

import json
from pathlib import Path

import pytest

from tests.commands.running import in_subprocess
from tests.drafting.networks import METHOD_CONFIGS, saved
from tests.serving import adapters, launching, servers

pytestmark = servers.needs_sglang
REFUSALS = {
    "LLAMA --accel-kv int3": "unknown kv format 'int3'",
    "LLAMA --accel-kv int4 --accel-kv-transform balanced": "needs calibration",
    "LLAMA --accel-kv int4 --evcit snapkv": "arguments: --evcit snapkv; did you mean --evict?",
    "LLAMA --accel-kv int4 --tp-size x": "invalid int value: 'x'",
    "LLAMA --accel-draft eagle": "unknown draft 'eagle'",
    "LLAMA --accel-draft /no/such/drafter": "there is no folder /no/such/drafter",
    "LLAMA --accel-draft KVSHOT": "the kv context, which runs in the transformers host only",
    "LLAMA --accel-pool-gb nan": "pool_gb must be a number above 0",
    "LLAMA --accel-base elsewhere": "base applies to bundles",
    "LLAMA --accel-kv int4 --disaggregation-mode prefill": "does not go with disaggregation",
    "LLAMA --accel-kv int4 --enable-hierarchical-cache": "does not go with HiCache",
    "LLAMA --accel-kv int4 --kv-cache-dtype fp8_e4m3": "SGLang's own cache formats",
    "LLAMA --accel-kv int4 --page-size 16": "needs --page-size 64",
    "LLAMA --accel-kv int4 --attention-backend triton": "needs --attention-backend accel",
    "LLAMA --accel-kv int4 --tp-size 3": "cannot be shared out among 3 ranks",
    "LLAMA --accel-kv int4 --device cuda": "no CUDA device",
    "LLAMA --accel-draft lookup --speculative-num-draft-tokens 33": "from 2 to 32",
    "LLAMA --accel-evict kvzap": "needs a trained scorer",
    "LLAMA --accel-evict window --accel-kv-budget 100": "below the 4 sinks and 128 recent",
    "LLAMA --accel-scan fathom --accel-scan-bits 999": "more than the 136 bits",
    "LLAMA --accel-learn LLAMA": "cannot use the drafter",
    "LLAMA --accel-learn NEW --accel-learn-gb 0.001": "learn_gb=0.001 is too little",
    "LLAMA --accel-learn NEW --accel-learn-device abacus": "cannot use the device 'abacus'",
    "LLAMA --accel-learn NEW --dp-size 2": "--learn does not go with --dp-size",
    "LLAMA --accel-learn-share 0.5": "learn_share needs a folder to learn in",
    "LLAMA --accel-kv int4 --lora-paths a=/no/such": "/no/such is not an adapter's folder",
    "LLAMA --accel-kv int4 --lora-paths DORA": "has DoRA, which SGLang does not apply",
    "LLAMA --accel-kv int4 --lora-paths LORA --lora-backend triton": "triton needs a GPU",
    "LLAMA --accel-kv int4 --lora-paths LORA --enable-lora-overlap-loading": "loading needs a GPU",
    "LLAMA --accel-kv int4 --lora-paths LORA --model-impl transformers": "no LoRA for its trans",
    "LLAMA --accel-kv int4 --enable-lora": "needs --max-lora-rank and --lora-target-modules",
    "GPT2 --accel-kv int4 --enable-lora": "no LoRA for GPT-2",
    "/no/such/model --accel-kv int4": "there is no folder /no/such/model",
}


@pytest.fixture(scope="module")
def outcomes(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    models = {"LLAMA": checkpoint(), "GPT2": checkpoint("gpt2")}
    models["LORA"] = adapters.save(checkpoint(), folder / "lora")
    models["DORA"] = adapters.changed(models["LORA"], folder / "dora", use_dora=True)
    models["NEW"] = folder / "learnt"
    models["TUNED"] = Path(__file__).parents[1] / "fixtures" / "v1" / "draft"
    models["KVSHOT"] = saved(folder / "drafter", METHOD_CONFIGS["kv"])
    lines = {
        "not asked": "LLAMA --device cpu",
        "asked": "LLAMA --accel-kv int4",
        "adapted": "LLAMA --accel-kv int4 --lora-paths LORA",
        "a bundle's draft": "TUNED",
        "no draft": "TUNED --accel-draft none",
        "not asked again": "LLAMA --device cpu",
    } | {line: line for line in REFUSALS}
    return launching.outcomes(lines, models, folder)


@pytest.mark.parametrize(("line", "message"), REFUSALS.items())
def test_an_unsupported_mix_stops_it_with_the_reason(outcomes, line, message):
    assert message in outcomes[line]["error"]
    assert "\n" not in outcomes[line]["error"]


def test_another_version_is_tried_with_a_warning_and_a_self_check(outcomes):
    tested, other = outcomes["asked"], outcomes["another version"]
    assert "tested on SGLang 1.0.1, and is being tried on 1.0.2" in other["warnings"]
    assert "being tried" not in tested["warnings"]
    assert (tested["settings"]["warmups"], other["settings"]["warmups"]) == (None, "accel")


def test_a_missing_target_refuses_its_own_feature_or_drops_a_guard(outcomes):
    assert outcomes["adapted"]["settings"]["lora_backend"] == "accel"
    assert "does not fit LoRA (lora.lora:" in outcomes["a missing target of LoRA"]["error"]
    assert "does not fit embeddings beside token ids" in outcomes["a missing guard"]["warnings"]
    assert "does not fit accel's KV pool (managers.req" in outcomes["a missing target"]["error"]


def test_a_bundles_draft_is_on_unless_it_is_turned_off(outcomes):
    assert outcomes["a bundle's draft"]["settings"]["speculative_algorithm"] == "ACCEL"
    assert outcomes["no draft"]["settings"]["speculative_algorithm"] is None


def test_it_changes_nothing_unless_it_is_asked(outcomes):
    assert outcomes["asked"]["has plan"]
    assert outcomes["asked"]["settings"]["attention_backend"] == "accel"
    assert (outcomes["platform"], outcomes["is hooked"]) == ("SRTPlatform", False)
    for name in ("not asked", "not asked again"):
        settings = outcomes[name]["settings"]
        assert not outcomes[name]["has plan"]
        assert "GLOO_SOCKET_IFNAME" not in outcomes[name]["exported"]
        assert (settings["attention_backend"], settings["page_size"]) == ("torch_native", 1)
        assert (settings["dtype"], settings["nccl_port"]) == ("auto", None)


def test_a_hook_that_fails_ends_a_scheduler_process():
    plan = {"is_cpu": True, "rendezvous": None, "settings": {"kv": {"kv": "int4"}}}
    code = (
        "from sglang.srt.managers.req import Req; del Req._compute_max_prefix_len\n"
        "from sglang.srt.plugins import load_plugins; load_plugins()"
    )
    env = servers.environment(ACCEL_SGLANG_PLAN=json.dumps(plan))
    result = in_subprocess(servers.BIN / "python", "-c", code, env=env)
    assert result.code == 1
    assert "does not fit accel's KV pool (managers.req" in result.err.splitlines()[-1]


def test_doctor_tries_both_hosts_in_sglangs_environment():
    result = in_subprocess(servers.BIN / "accel", "doctor", "--json", env=servers.environment())
    states = {finding["part"]: finding["state"] for finding in json.loads(result.out)}
    assert states["SGLang plugin"] == states["reference kernels"] == "ok"
    features = {part: state for part, state in states.items() if part.startswith("SGLang: ")}
    assert "SGLang: eviction" in features
    assert [part for part, state in features.items() if state != "ok"] == []
