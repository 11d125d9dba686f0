"""What every method and context must do. test_block_drafts.py has the tests of their output."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.hf.answers import answer
from accel.hf.drafting import scorer_for
from accel.hf.model import runtime_of
from accel.hf.target_kv import target_kv_after
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from drafters.base import Request
from drafters.block_drafter.drafting import BlockSource
from drafters.methods.assembly import method_of
from drafters.methods.base import greedy
from drafters.train.metrics import draft_metrics
from drafters.train.scoring import AnchorSet, DraftScorer
from tests import tiny
from tests.drafting.networks import (
    METHOD_CONFIGS,
    RECIPES,
    example,
    network,
    overfitted,
    saved,
    tables,
)
from tests.drafting.scripted import alone, pick_by_functions, whole_chains

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
every_config = pytest.mark.parametrize("config", METHOD_CONFIGS.values(), ids=METHOD_CONFIGS)


def drafted_logits(scorer, case, anchors):
    """`[anchors, drafts, vocabulary]`: what the last pass chose by, on stored features."""
    blocks, truth = scorer.blocks([AnchorSet(case, torch.tensor(anchors))], is_blind=True)
    seen = {}

    def choose(logits, ids, first):
        for at, own in enumerate(logits.unbind(1)):
            whole = torch.full((len(own), tiny.VOCABULARY), -torch.inf)
            seen[first + at] = whole.scatter_reduce(1, ids[:, at], own, "amax")
        return greedy(logits, ids, first)

    if method := method_of(scorer.network):
        method.draft(blocks, choose)
    else:
        choose(scorer.forced_logits(blocks, truth), blocks.ids, 0)
    return torch.stack(list(seen.values()), 1)


@pytest.mark.parametrize("ids", [None, torch.arange(200, 290)])
@every_config
def test_decoding_gives_the_logits_of_training(backend, config, ids, monkeypatch):
    """Two rows, whose features come a few at a time, and are not always asked about."""
    monkeypatch.setattr("drafters.block_drafter.row_blocks.SLACK", 3)
    pick_by_functions(monkeypatch)
    model, frozen = network(config), tables(ids)
    cases = [example(aux_layers=len(model.shape.layer_ids)) for _ in range(2)]
    drafter, starts = BlockSource(model, frozen, torch.float32)(), [0, 0]

    def request(case, anchor, seen):
        def pick(slot, logits):
            seen[slot] = logits
            # A Markov head is trained on the true token before each slot.
            is_forced = model.markov_head and logits[case.tokens[anchor + 1 + slot]].isfinite()
            return int(case.tokens[anchor + 1 + slot] if is_forced else logits.argmax())

        return Request(case.tokens[: anchor + 1].tolist(), 31, pick)

    for anchors in ([1, 12], [2, 15], [5, 16], [30, 17], [31, 33]):
        seen = [{}, {}]
        for row, case in enumerate(cases):
            for at in range(starts[row], anchors[row], 4):
                drafter.observe(row, at, case.features[at : min(at + 4, anchors[row])])
        starts = anchors
        drafter.propose({row: request(cases[row], anchors[row], seen[row]) for row in (0, 1)})
        for case, anchor, own in zip(cases, anchors, seen, strict=True):
            expected = drafted_logits(DraftScorer(model, frozen), case, [anchor, 35])[0]
            # With few tokens to choose from, a Markov head cannot be given the true ones.
            slots = 1 if model.markov_head and ids is not None else model.shape.drafts
            actual = torch.stack([own[slot] for slot in range(slots)])
            assert_close(
                actual.clamp(min=-1e4), expected[:slots].clamp(min=-1e4), atol=1e-3, rtol=0
            )


@every_config
def test_features_at_and_after_the_anchor_are_not_seen(config):
    scorer = DraftScorer(network(config), tables())
    case = example(aux_layers=len(scorer.network.shape.layer_ids))

    def logits(scrambled_from):
        features = case.features.clone()
        features[scrambled_from:].normal_()
        return drafted_logits(scorer, case._replace(features=features), [20, 30])[0]

    assert torch.equal(logits(20), logits(40))
    assert not torch.allclose(logits(19), logits(40), atol=1e-3)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.slow
def test_an_overfitted_drafter_is_accepted_after_export(llama, tmp_path, recipe):
    asked, plain = tiny.ids(4, 6), accel.load(llama, device="cpu")
    target = Checkpoint.find(llama)
    shape = overfitted(tmp_path, target, plain, asked.tolist(), 25, steps=160, **recipe)

    model = alone(accel.load(llama, draft=tmp_path, device="cpu"))
    expected = plain.generate(asked, max_new_tokens=25)
    with whole_chains():
        assert torch.equal(model.generate(asked, max_new_tokens=25), expected)
    record = accel.stats(model).drafts
    assert record.tokens / record.rounds > 0.85 * (shape.drafts + 1)

    examples = answer(plain, asked.tolist(), shape.layer_ids, 25)
    found = draft_metrics(scorer_for(DrafterFiles.find(tmp_path), plain), examples)
    assert found.tokens_per_pass == pytest.approx(record.tokens / record.rounds, rel=0.1)
    assert min(found.slots) > 0.9

    packed = {"kv": "int4", "recent": 8, "device": "cpu"}
    model = alone(accel.load(llama, draft=tmp_path, **packed))
    expected = accel.load(llama, **packed).generate(asked, max_new_tokens=25)
    assert torch.equal(model.generate(asked, max_new_tokens=25), expected)
    assert accel.stats(model).accepted_tokens > 20


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_kvshot_reads_what_transformers_caches(checkpoint, name):
    """At position 0, RoPE turns nothing, and only YaRN scales."""
    plain = tiny.plain(checkpoint(name))
    scale = plain.model.rotary_emb.attention_scaling if name == "qwen3" else 1
    output = plain(tiny.ids(9, 1), output_hidden_states=True, use_cache=True)
    layer = output.past_key_values.layers[1]
    target_kv = target_kv_after(accel.load(checkpoint(name), device="cpu"), [0])
    expected = torch.stack((layer.keys / scale, layer.values)).flatten(2)[:, :, None]
    assert tiny.error(target_kv(output.hidden_states[1]), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("xpress", {"method_name": "eagle"}, "method_name is 'eagle'; accel runs xpress"),
        ("xpress", {"method_passes": 10**9}, "method_passes is 1000000000, and must be at most"),
        ("xpress", {"method_rank": 8}, r"xpress_head.w1.weight is \[300, 16\]"),
        ("xpress", {"method_name": None}, "has the tensor xpress_head"),
        ("dspine", {"sample_from_anchor": True}, "dspine needs the fill-in layout"),
        ("dedit", {"method_proposal_mix": []}, "method_proposal_mix is"),
        ("kv", {"draft_context": "cache"}, "draft_context is 'cache'"),
        ("kv", {"target_kv_width": None}, "target_kv_width is missing"),
        ("kv", {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [1]}}, "layer 2, which"),
    ],
)
def test_a_config_that_does_not_describe_it_is_refused(llama, tmp_path, name, change, message):
    config = METHOD_CONFIGS[name]
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, draft=saved(tmp_path, config | change, network(config).state_dict()))


def fixture_drafts(folder):
    """Tokens and confidences, each `[anchors, drafts]`, on the base model's features."""
    model = accel.load(FIXTURES / "base", draft=folder, device="cpu")
    ids, drafter = torch.arange(40, 240, 7)[None], runtime_of(model).sources["drafter"]()
    features = tiny.plain(FIXTURES / "base")(ids, output_hidden_states=True).hidden_states[1]
    anchors = (5, 14, 27)
    for row, anchor in enumerate(anchors):
        drafter.observe(row, 0, features[0, :anchor, None].detach())
    asked = {row: Request(ids[0, : at + 1].tolist(), 2, None) for row, at in enumerate(anchors)}
    return [
        [list(part) for part in parts]
        for parts in zip(*drafter.propose(asked).values(), strict=True)
    ]


@pytest.mark.parametrize("name", ["xpress", "dspine", "dedit-hybrid", "flashmap-kv"])
def test_released_drafters_draft_as_they_did(name):
    """These fixtures stand for what users have stored. Never regenerate them."""
    tokens, confidences, _ = fixture_drafts(FIXTURES / "drafters" / name)
    recorded = json.loads((FIXTURES / "drafters/expected.json").read_text())[name]
    assert tokens == recorded[0]
    assert_close(confidences, recorded[1], atol=0, rtol=0.02)
