"""What the launcher makes of SGLang's own speculative flags."""

import json

import pytest

from tests.serving import launching, servers

pytestmark = servers.needs_sglang
EAGLE = "LLAMA --accel-kv int4 --speculative-algorithm EAGLE3 --speculative-draft-model-path LLAMA2"
DFLASH = "LLAMA --accel-kv int4 --speculative-algorithm dflash --speculative-draft-model-path"
REFUSALS = {
    f"{EAGLE} --speculative-eagle-topk 4": "chains, not trees",
    f"{EAGLE} --speculative-num-steps 32": "2 to 32 tokens, not 33",
    f"{EAGLE} --speculative-num-draft-tokens 1": "2 to 32 tokens, not 1",
    f"{EAGLE} --accel-draft lookup": "EAGLE3 does not go with accel's own drafts",
    f"{EAGLE} --accel-learn NEW": "does not go with --learn",
    f"{EAGLE} --accel-evict snapkv": "does not go with eviction",
    f"{EAGLE} --speculative-adaptive": "--speculative-adaptive",
    f"{EAGLE} --enable-multi-layer-eagle": "--enable-multi-layer-eagle",
    f"{EAGLE} --enable-mixed-chunk": "--enable-mixed-chunk",
    f"{EAGLE} --speculative-accept-threshold-acc 0.5": "--speculative-accept-threshold-acc",
    f"{EAGLE} --speculative-token-map words.pt": "--speculative-token-map",
    f"{EAGLE} --speculative-draft-attention-backend accel": "the drafter cannot use",
    f"{DFLASH} WIDE": "2 to 32 tokens, not 40",
    f"{DFLASH} SELECTOR": "with a candidate selector",
    f"{DFLASH} /no/such/drafter": "cannot read the config of /no/such/drafter",
    "LLAMA --accel-kv int4 --speculative-algorithm DFLASH": "needs a drafter",
    "LLAMA --accel-kv int4 --speculative-algorithm NEXTN": "has no prediction heads",
    "LLAMA --accel-kv int4 --speculative-algorithm NGRAM": "does not go with SGLang's NGRAM",
    "LLAMA --accel-kv int4 --speculative-algorithm NEXTN --speculative-draft-model-path GEMMA": (
        "FROZEN_KV_MTP"
    ),
}
CHAINS = {
    EAGLE: 3,
    f"{EAGLE} --speculative-num-steps 5": 5,
    f"{EAGLE} --speculative-num-draft-tokens 32": 31,
}
DRAFTERS = {
    "LLAMA2": {"architectures": ["LlamaForCausalLMEagle3"]},
    "GEMMA": {"architectures": ["Gemma4AssistantForCausalLM"]},
    "WIDE": {"architectures": ["DFlashDraftModel"], "block_size": 40},
    "SELECTOR": {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"selector_rank": 8, "selector_top_k": 4},
    },
}


@pytest.fixture(scope="module")
def outcomes(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    config = json.loads((llama / "config.json").read_text())
    for name, fields in DRAFTERS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config | fields))
    words = {name: folder / name for name in (*DRAFTERS, "NEW")} | {"LLAMA": llama}
    return launching.outcomes({line: line for line in (*REFUSALS, *CHAINS)}, words, folder)


@pytest.mark.parametrize(("line", "message"), REFUSALS.items())
def test_what_cannot_work_stops_it_by_name(outcomes, line, message):
    assert message in outcomes[line]["error"]


@pytest.mark.parametrize(("line", "steps"), CHAINS.items())
def test_eagle_drafts_a_chain_on_a_backend_of_its_own(outcomes, line, steps):
    settings = outcomes[line]["settings"]
    names = ("eagle_topk", "num_steps", "num_draft_tokens", "draft_attention_backend")
    assert [settings[f"speculative_{name}"] for name in names] == [
        *(1, steps, steps + 1),
        "accel_blocks",
    ]
