"""Early exits, and drafts from them."""

import json
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import accel
from accel.compression.parts import describe, open_bundle, report
from accel.compression.stages.early_exit import ExitPart
from accel.hf import layers
from accel.hf.answers import answer
from accel.hf.observed import ObservedTransformer
from accel.hf.runtime import runtime_of
from accel.runtime import lent_pages
from drafters.self_drafting.tide import fitting
from drafters.self_drafting.tide.drafting import ExitDrafts
from drafters.self_drafting.tide.exits import FIRST_POSITION
from tests import tiny
from tests.drafting.scripted import Decoys, alone, draft_with
from tests.drafting.test_speculation import encoded, generated, oracle_for
from tests.self_drafting import models
from tests.self_drafting.checks import acceptance, assert_lossless, both_caches

PROMPT = torch.randint(tiny.PAD, (1, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def reference(source, bundle, ids, first):
    """Transformers' logits if tokens from `first` on may leave, and each one's last layer."""
    plain, tensors = tiny.plain(source), load_file(bundle / "accel.early_exit.safetensors")
    left, finals = torch.full(ids.shape[1:], models.DEPTH - 1), torch.zeros(ids.shape[1], 72)

    def after(layer, arguments, output):
        index = layer.self_attn.layer_idx
        x = output[0].where((left >= index)[:, None], arguments[0][0])
        if index in models.ROUTERS:
            own = {name: stack[models.ROUTERS.index(index)] for name, stack in tensors.items()}
            unit = F.rms_norm(x, [72], eps=1e-6)
            odds = (
                F.silu(F.linear(unit, own["down"], own["down_bias"])) @ own["up"][0]
                + own["up_bias"]
            )
            leaves = (odds > 0) & (left > index) & (torch.arange(len(x)) >= first)
            left[leaves], finals[leaves] = (
                index,
                F.linear(unit, own["lens"], own["lens_bias"])[leaves],
            )
        return (x.where((left == index)[:, None], finals) if index == models.DEPTH - 1 else x)[None]

    for layer in plain.model.layers:
        layer.register_forward_hook(after)
    return plain(ids).logits[0], left


def test_decoding_leaves_where_the_routers_say_and_skips_the_rest(deep, routed):
    model = accel.load(routed, device="cpu")
    with mock.patch.object(layers, "decode_layer", wraps=layers.decode_layer) as runs:
        out = model.generate(
            PROMPT,
            max_new_tokens=120,
            do_sample=True,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
    expected, left = reference(deep, routed, out.sequences[:, :-1], 12)
    assert tiny.error(torch.cat(out.logits), expected[11:]) < 1e-5
    assert min(Counter(left[12:].tolist())[layer] for layer in (1, 3, 5)) > 3
    assert runs.call_count == (left[12:] + 1).sum()
    assert accel.stats(model).skipped_layers == pytest.approx(5 - left[12:].float().mean())
    assert tiny.error(expected, tiny.plain(deep)(out.sequences[:, :-1]).logits[0]) > 0.01


@pytest.mark.parametrize("length", [20, 90])
def test_a_score_shows_what_decoding_would_lose(deep, routed, length):
    ids = tiny.ids(1, length)
    with torch.no_grad():
        logits = accel.load(routed, device="cpu")(ids).logits[0]
    assert tiny.error(logits, reference(deep, routed, ids, FIRST_POSITION)[0]) < 1e-5


@both_caches
def test_a_token_leaves_alike_in_a_batch_and_in_a_tree(routed, cache, verify_everything):
    model, inputs = accel.load(routed, device="cpu", **cache), encoded()
    expected = generated(model, inputs, eos_token_id=None)
    single = generated(model, encoded(["Hi"]), eos_token_id=None)
    assert torch.equal(single[0, -60:], expected[2, -60:])
    draft_with(model, Decoys(oracle_for(expected, inputs).answers))
    assert torch.equal(generated(model, inputs, eos_token_id=None), expected)
    assert accel.stats(model).accepted_tokens > 90


def test_none_and_a_threshold_of_one_give_the_whole_model(deep, routed):
    expected = generated(tiny.plain(deep), encoded())
    assert not torch.equal(generated(accel.load(routed), encoded()), expected)
    for options in ({"early_exit": "none"}, {"exit_threshold": 1.0}, {"draft": "tide"}):
        assert torch.equal(generated(accel.load(routed, **options), encoded()), expected)


@both_caches
def test_drafts_change_no_token(routed, cache):
    assert_lossless(routed, "tide", **cache)


def test_drafts_change_no_token_in_sliding_windows(tmp_path):
    source = models.deep(tmp_path / "m", "mistral", head_dim=32)
    assert_lossless(models.with_routers(source, tmp_path / "b"), "tide")


def test_verifying_runs_no_token_through_a_layer_again(routed):
    model, tokens = alone(accel.load(routed, draft="tide", device="cpu")), Counter()

    def counted(decoder, layer, batch, x, *more, stock=layers.decode_layer):
        tokens[id(decoder)] += x.numel() // 72
        return stock(decoder, layer, batch, x, *more)

    with (
        mock.patch.object(layers, "decode_layer", counted),
        mock.patch.object(lent_pages, "decode_layer", counted),
    ):
        generated(model, encoded())
    stats = accel.stats(model)
    assert 10 < stats.accepted_tokens < stats.drafted_tokens
    assert list(tokens.values()) == [stats.drafts.rounds + stats.drafted_tokens] * models.DEPTH


@pytest.mark.parametrize("change", ["hook", "embedding"])
def test_a_change_to_the_model_is_not_bypassed(deep, routed, change):
    model, plain = alone(accel.load(routed, draft="tide")), tiny.plain(deep)
    table = torch.nn.Embedding(tiny.VOCABULARY, 72)
    for own in (model, plain):
        if change == "embedding":
            own.set_input_embeddings(table)
            continue
        own.model.layers[0].register_forward_hook(lambda layer, given, out: out.roll(1, -1))
    with pytest.warns(accel.AccelWarning, match="a hook has changed the model's layers"):
        assert torch.equal(generated(model, encoded()), generated(plain, encoded()))


def test_routers_overfit_eight_sequences(deep):
    model = accel.load(deep, device="cpu")
    examples = answer(model, models.prompts(), (1, models.DEPTH - 1), models.ANSWER_TOKENS)
    states, lasts = torch.cat([x.features[x.prompt_length :] for x in examples]).unbind(1)
    tokens = torch.cat([x.teacher_ids[1:, 0] for x in examples])
    fitted = fitting.fit(
        states, lasts, tokens, lambda x: model.lm_head(model.model.norm(x)).argmax(1)
    )
    part = ExitPart([1], {name: x[None] for name, x in fitted.items()}, 0.5)
    runtime = runtime_of(model)
    lent = ObservedTransformer(model).target("")
    runtime.sources = {"drafter": ExitDrafts(part.routers(runtime.like), *lent)}
    assert acceptance(model) > 0.95 and accel.stats(model).accepted_tokens > 80


def test_compress_calibrates_a_threshold_that_holds_on_other_text(deep, tmp_path):
    bundle = accel.compress(deep, tmp_path / "b", early_exit="tide", exit_tokens=16000)
    lines = dict(report(describe(open_bundle(bundle))))
    assert (
        lines["Routers after layers"] == "2"
        and "held_out_agreement" in lines["Routers' calibration"]
    )
    model, plain = accel.load(bundle), tiny.plain(deep)
    ids = model.generate(**encoded(), max_new_tokens=200, eos_token_id=None, do_sample=True)[1:2]
    with torch.no_grad():
        assert (model(ids).logits.argmax(2) == plain(ids).logits.argmax(2)).float().mean() > 0.97
    eager = accel.load(bundle, exit_threshold=0.5)
    eager.generate(PROMPT, max_new_tokens=30)
    assert accel.stats(eager).skipped_layers > 1


def test_compress_warns_if_no_token_may_exit(deep, tmp_path, monkeypatch):
    monkeypatch.setattr("accel.compression.stages.early_exit.AGREEMENT", 1.1)
    with pytest.warns(accel.AccelWarning, match="no token will exit"):
        bundle = accel.compress(deep, tmp_path / "b", early_exit="tide", exit_tokens=4000)
    assert ExitPart.of(open_bundle(bundle)).threshold == 1


def test_routers_go_with_packed_weights_and_a_table(deep, tmp_path):
    others = {"weights": "int8", "calibration_tokens": 0, "draft": "ngram", "draft_tokens": 500}
    options = {"early_exit": "tide", "exit_tokens": 4000, "exit_threshold": 0.5} | others
    bundle = accel.compress(deep, tmp_path / "b", **options)
    assert "early exit, which changes the output" in (bundle / "README.md").read_text()
    (model := accel.load(bundle, draft="none")).generate(PROMPT, max_new_tokens=30)
    assert accel.stats(model).skipped_layers > 1
    assert_lossless(bundle, "tide", draft_memory="request")


@pytest.mark.parametrize("options", [{}, {"exit_threshold": 0.9}, {"draft": "tide"}])
def test_saving_keeps_the_routers_and_their_use(routed, tmp_path, options):
    (model := accel.load(routed, **options)).save_pretrained(tmp_path / "saved")
    again = accel.load(tmp_path / "saved")
    assert runtime_of(again).sources.keys() == runtime_of(model).sources.keys()
    assert torch.equal(generated(again, encoded()), generated(model, encoded()))


def test_a_cache_with_filled_layers_is_refused_by_the_whole_model(routed):
    cache = accel.new_cache(model := accel.load(routed))
    tiny.forward(model, PROMPT, cache)
    with pytest.raises(accel.AccelError, match="made with early_exit=tide, and this model has"):
        tiny.forward(accel.load(routed, early_exit="none"), PROMPT, cache)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"early_exit": "tide", "draft": "tide"}, "verifies at full depth"),
        ({"early_exit": "none", "exit_threshold": 0.9}, "exit_threshold applies to"),
        ({"exit_threshold": 1.5}, "exit_threshold must be a number above 0 and at most 1"),
        ({"evict": "window"}, "tide does not go with evict"),
        ({"draft": "tide", "scan": "fathom"}, "tide does not go with scan"),
    ],
)
def test_options_that_do_not_go_together(routed, options, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.load(routed, **options)


def test_other_models_are_refused(deep, routed, checkpoint, tmp_path):
    with pytest.raises(accel.AccelError, match=r"accel compress .* --early-exit tide"):
        accel.load(deep, draft="tide")
    with pytest.raises(accel.AccelError, match="'gpt2' is not one"):
        accel.compress(checkpoint("gpt2"), tmp_path / "b", early_exit="tide")
    with pytest.raises(accel.AccelError, match=r"another model|not the model"):
        accel.load(routed, base=models.deep(tmp_path / "other", seed=1))


def test_routers_after_a_layer_that_is_not_there_are_damage(routed, tmp_path):
    manifest = json.loads((routed / "accel.json").read_text())
    manifest["parts"]["early_exit"]["layer_ids"] = [1, 5]
    (shutil.copytree(routed, tmp_path / "b") / "accel.json").write_text(json.dumps(manifest))
    with pytest.raises(accel.AccelError, match=r"layer_ids are \[1, 5\]"):
        accel.load(tmp_path / "b")
