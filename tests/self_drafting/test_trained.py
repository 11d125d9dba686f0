"""AdaMTP's heads and Set Block Decoding's adapter."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

import accel
from accel.config.model import Settings
from accel.hf.answers import answer
from accel.hf.drafting import self_scorer
from accel.hf.self_drafts.finding import find_self_drafts
from accel.io.checkpoint import Checkpoint
from drafters.self_drafting.sbd.drafting import revealed
from drafters.train import segments
from drafters.train.blocks import AnchorSet
from drafters.train.examples import Example
from drafters.train.losses import loss_of
from drafters.train.scoring import Scores
from tests import tiny
from tests.drafting.scripted import alone
from tests.drafting.test_speculation import encoded, generated
from tests.self_drafting import models
from tests.self_drafting.checks import INT4, acceptance, assert_lossless, recorded_drafts

pytestmark = pytest.mark.slow
LEARNT = {"max_new_tokens": models.ANSWER_TOKENS}


@pytest.fixture(params=["adamtp", "sbd"])
def drafter(request):
    return request.getfixturevalue(request.param)


def test_it_overfits_eight_sequences(llama, drafter):
    assert acceptance(accel.load(llama, draft=drafter, device="cpu")) > 0.97


def test_the_papers_plain_heads_overfit_too(llama, tmp_path):
    folder = models.overfitted(llama, tmp_path / "d", "adamtp", 300, markov=False)
    assert not any("markov" in x or "trunk" in x for x in load_file(folder / "model.safetensors"))
    assert acceptance(accel.load(llama, draft=folder, device="cpu")) > 0.95


@pytest.mark.parametrize(
    "options",
    [{}, INT4, {"evict": "window", "kv_budget": 64, "recent": 16}],
    ids=["exact", "int4", "evict"],
)
def test_it_changes_no_token(llama, drafter, options):
    assert_lossless(llama, drafter, **options)


@pytest.mark.filterwarnings("ignore:running on the")
def test_decoding_drafts_what_training_scores(llama, drafter, backend):
    """On new text, where a difference between the two could not hide behind a learnt answer."""
    model, prompt = alone(accel.load(llama, draft=drafter, device="cpu")), tiny.ids(1, 70)
    found = find_self_drafts(Settings(draft=str(drafter)), Checkpoint.find(llama))
    [example] = answer(model, prompt.tolist(), found.layer_ids, 30)
    with recorded_drafts() as drafts:
        model.generate(prompt, max_new_tokens=len(example.teacher_ids))
    scorer, same = self_scorer(found, model), []
    for (_, length), tokens in drafts.items():
        with torch.no_grad():
            [scored], _ = scorer.guesses(AnchorSet(example, torch.tensor([length - 1])))
        # Heads are scored after the true parent, so only their first slots compare.
        pairs = zip(tokens[: 1 if found.layer_ids else None], scored[0].tolist(), strict=False)
        same += [ours == theirs for ours, theirs in pairs]
    # Training holds its hidden states in bfloat16.
    assert len(same) > 15 and sum(same) / len(same) > 0.9


def example_with(entropies):
    """Its answer's tokens are each drawn from so many equal ones."""
    logits = torch.where(torch.arange(8) < torch.tensor(entropies)[:, None], 0.0, -1e4)
    return Example(torch.zeros(2 + len(logits)), torch.empty(0), logits.int(), logits)


def test_a_slot_counts_only_within_its_anchors_segment():
    example = example_with([1, 1, 8, 4, 4, 1, 6, 1])
    jump = segments.jump_for([example], 4)
    assert 0 <= jump < math.log(6)
    counted = segments.in_segment(example, torch.tensor([2, 3, 4, 6, 8]), 3, jump)
    assert counted.int().tolist() == [[1, 0, 0], [0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 1]]
    logits, labels = torch.randn(5, 3, 7, requires_grad=True), torch.zeros(5, 3, dtype=torch.long)
    scores = Scores(logits, labels, labels[..., None], logits[..., :1].detach(), counted)
    loss_of(scores, "segments", 0).backward()
    assert torch.equal(logits.grad.any(2), counted)


def test_the_joint_lora_is_an_adapter_that_the_heads_fit(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("drafters.self_drafting.adamtp.method.LORA_RATE", 0.3)
    monkeypatch.setattr("drafters.self_drafting.adamtp.method.JOINT_SHARE", 1)
    folder = models.overfitted(llama, tmp_path / "d", "adamtp", 200, lora_rank=16)
    ids, stock = tiny.ids(1, 20), peft.PeftModel.from_pretrained(tiny.plain(llama), folder)
    model = accel.load(llama, draft=folder, adapter=folder, device="cpu")
    with torch.no_grad():
        assert tiny.error(model(ids).logits, stock(ids).logits) < 1e-4
        assert tiny.error(stock(ids).logits, tiny.plain(llama)(ids).logits) > 0.05
    with pytest.warns(accel.AccelWarning, match="was trained with a LoRA"):
        without = accel.load(llama, draft=folder, device="cpu")
    assert acceptance(model) > max(0.97, acceptance(without))


def test_the_sampler_leaves_the_largest_entropy_out_of_its_sum():
    entropies = torch.tensor([[0.3, math.inf, 0.05, 2.0, 0.1], [math.inf, 3.0, 4.0, 5.0, math.inf]])
    assert revealed(entropies, 0.0).int().tolist() == [[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]
    assert revealed(entropies, 0.2).int().tolist() == [[1, 0, 1, 0, 1], [0, 1, 0, 0, 0]]
    assert torch.equal(revealed(entropies, 99), entropies.isfinite())


def test_a_blocks_first_token_is_the_models_own(llama, sbd):
    model, prompt = alone(accel.load(llama, draft=sbd, device="cpu")), tiny.ids(1, 70)
    with recorded_drafts() as drafts:
        ids = model.generate(prompt, max_new_tokens=40, eos_token_id=None)[0]
    firsts = {length: tokens[0] for (_, length), tokens in drafts.items() if tokens}
    assert len(firsts) > 10 and all(ids[length] == token for length, token in firsts.items())


def test_unverified_blocks_save_passes_on_what_was_learnt(llama, sbd):
    prompts, passes = torch.tensor(models.prompts()), []
    for bound in (0.0, 6.0):
        model = accel.load(llama, draft=sbd, unverified_blocks=bound)
        ids = model.generate(prompts, **LEARNT)
        assert (ids == tiny.plain(llama).generate(prompts, **LEARNT)).float().mean() > 0.9
        passes.append(accel.stats(model).target_passes + accel.stats(model).drafts.model_passes)
    assert passes[0] == models.ANSWER_TOKENS and passes[1] < 0.7 * passes[0]


def test_unverified_blocks_change_the_text_and_keep_the_cache_exact(llama, sbd):
    model, plain = accel.load(llama, draft=sbd, unverified_blocks=50), tiny.plain(llama)
    prompt, options = tiny.ids(1, 9), {"max_new_tokens": 40, "eos_token_id": None}
    out = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    assert not torch.equal(out.sequences, plain.generate(prompt, **options))
    assert accel.stats(model).accepted_tokens == accel.stats(model).drafted_tokens > 30
    assert tiny.error(torch.cat(out.logits), plain(out.sequences[:, :-1]).logits[0, 8:]) < 1e-5

    banned = out.sequences[0, 10:].unique().tolist()
    assert not set(model.generate(prompt, **options, suppress_tokens=banned)[0, 9:].tolist()) & set(
        banned
    )
    with pytest.warns(accel.AccelWarning, match="sampled blocks are verified"):
        sampled = generated(model, encoded(), do_sample=True)
    assert torch.equal(sampled, generated(plain, encoded(), do_sample=True))


def test_blocks_stop_aloud_once_the_scan_has_started(llama, sbd):
    options = {"scan": "fathom", "scan_keys": 128, "scan_from": 130}
    model = alone(accel.load(llama, draft=sbd, **options))
    with pytest.warns(accel.AccelWarning, match="the scan has started"):
        ids = generated(model, encoded())
    assert torch.equal(ids, generated(accel.load(llama, **options), encoded()))


@pytest.mark.parametrize("draft", [None, "ngram", "adamtp"])
def test_only_sbd_may_go_unverified(llama, draft, request):
    draft = request.getfixturevalue(draft) if draft == "adamtp" else draft
    with pytest.raises(accel.AccelError, match="unverified_blocks needs a draft from"):
        accel.load(llama, draft=draft, unverified_blocks=0.1)


def test_a_packed_copy_of_the_model_takes_it(llama, drafter, tmp_path):
    packed = accel.compress(llama, tmp_path / "p", weights="int8", calibration_tokens=0)
    assert_lossless(packed, drafter)


@pytest.mark.parametrize(("name", "seed"), [("llama", 1), ("qwen3", 0), ("gpt2", 0)])
def test_a_file_for_another_model_is_refused_by_name(checkpoint, drafter, name, seed):
    other = checkpoint(name, seed)
    # Another worker may have trained it, on its own copy of the model.
    message = rf"trained for \S+/llama\d+, and {other} is another model"
    with pytest.raises(accel.AccelError, match=message):
        accel.load(other, draft=drafter)


@pytest.mark.parametrize(
    ("sizes", "tensors", "message"),
    [
        ({"drafts": 99}, {}, "sizes drafts is 99, which is out of range"),
        ({"layers": 10**9}, {}, "sizes layers is"),
        ({"layer_ids": [7]}, {}, "sizes layer_ids is"),
        ({"hidden": "wide"}, {}, "sizes hidden: Input should be a valid integer"),
        ({"rank": 8}, {}, r"markov_head.mlp.gate_proj.weight is \[64, 144\]"),
        ({}, {"mtp.norm.weight": None}, "mtp.norm.weight is missing"),
        ({}, {"mtp.norm.weight": torch.full((72,), math.nan)}, "is damaged: .* not finite"),
    ],
)
def test_damage_is_named(llama, adamtp, tmp_path, sizes, tensors, message):
    folder = models.changed(shutil.copytree(adamtp, tmp_path / "d"), tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"sizes": config["sizes"] | sizes}))
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, draft=folder)
