"""A checkpoint's prediction head, and Gemma 4's assistant, against transformers' use of them."""

import functools
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.generation import candidate_generator
from transformers.modeling_layers import MtpModel

import accel
from accel.hf.runtime import runtime_of
from accel.hf.self_drafts import prediction_head
from accel.io.checkpoint import Checkpoint
from accel.io.prediction_heads import PredictionHead
from drafters.base import Request
from tests import tiny
from tests.drafting.scripted import alone
from tests.self_drafting import models
from tests.self_drafting.checks import assert_lossless, both_caches, recorded_drafts
from tests.serving import hybrids

KINDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe")
PROMPT = torch.randint(tiny.PAD, (1, 45), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": None}


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return functools.cache(lambda kind: models.with_head(kind, tmp_path_factory.mktemp(kind) / "m"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return models.with_assistant(tmp_path_factory.mktemp("gemma") / "m")


def drafts_of(source, draft="mtp", **options):
    model = alone(accel.load(source, draft=draft, device="cpu", **options))
    with recorded_drafts() as found:
        ids = model.generate(PROMPT, **GREEDY)
    return {length: tokens for (_, length), tokens in found.items() if tokens}, ids


def stock_drafts(kind, plain, **options):
    found, stock = {}, kind.get_candidates

    def recording(generator, input_ids, *arguments, **keywords):
        ids, logits = stock(generator, input_ids, *arguments, **keywords)
        found[input_ids.shape[1]] = ids[0, input_ids.shape[1] :].tolist()
        return ids, logits

    with mock.patch.object(kind, "get_candidates", recording):
        plain.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), **GREEDY | options)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_draft_is_that_of_use_mtp(headed, kind):
    plain = models.stock_with_head(headed(kind))
    ours, ids = drafts_of(headed(kind))
    assert torch.equal(ids, plain.generate(PROMPT, **GREEDY))
    theirs = stock_drafts(candidate_generator.MTPCandidateGenerator, plain, use_mtp=True)
    shared = [length for length in ours if theirs.get(length)]
    assert len(shared) > 12
    assert [ours[length][0] for length in shared] == [theirs[length][0] for length in shared]


@torch.no_grad()
def chain_of(plain, head, ids, count):
    """Runs transformers' head over the whole text again for each token."""
    hidden, tokens = plain.model(ids[:, :-1]).last_hidden_state, ids[:, 1:]
    for _ in range(count):
        positions = torch.arange(tokens.shape[1])[None]
        last = head.forward_layer(0, hidden, positions, None, input_ids=tokens)[:, -1:]
        hidden = torch.cat((hidden, last), 1)
        tokens = torch.cat((tokens, plain.lm_head(last).argmax(2)), 1)
    return tokens[0, -count:].tolist()


def test_rows_may_join_skip_accept_and_leave(headed):
    plain = models.stock_with_head(headed("deepseek_v3"))
    head = MtpModel.from_pretrained(plain).float()
    drafter = runtime_of(accel.load(headed("deepseek_v3"), draft="mtp")).sources["drafter"]()
    texts = {row: tiny.ids(length).tolist() for row, length in enumerate((70, 3, 40))}
    seen = dict.fromkeys(texts, 0)
    for number, rows in enumerate([[1], [0, 1], [2, 0], [0, 1, 2], [1, 2], [0, 2]]):
        if number == 4:
            drafter.forget(1)
            texts[1], seen[1] = [5, 6], 0
        for row in rows:
            hidden = plain.model(torch.tensor([texts[row][:-1]])).last_hidden_state.detach()
            drafter.observe(row, seen[row], hidden[0, seen[row] :, None])
            seen[row] = len(texts[row]) - 1
        drafts = drafter.propose({row: Request(texts[row], 2 + row, None) for row in rows})
        for row in rows:
            assert drafts[row].tokens == chain_of(plain, head, torch.tensor([texts[row]]), 2 + row)
            texts[row] += [*drafts[row].tokens[:number], *[9] * (40 if number == 2 else 1)]


def test_a_row_holds_no_more_than_its_limit(headed, monkeypatch):
    monkeypatch.setattr(prediction_head, "MOST_HELD", 20)
    model = alone(accel.load(headed("glm4_moe"), draft="mtp"))
    drafter = runtime_of(model).sources["drafter"]()
    runtime_of(model).sources["drafter"] = lambda: drafter
    with recorded_drafts() as found:
        model.generate(PROMPT, **GREEDY)
    assert sum(map(bool, found.values())) > 12 and max(drafter._cache.store.lengths) <= 20


@both_caches
@pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v3"])
def test_a_head_changes_no_token(headed, kind, cache):
    assert_lossless(headed(kind), "mtp", **cache)


def test_auto_takes_a_head_or_an_assistant_where_there_is_one(headed, gemma, llama):
    for source in (headed("glm4_moe"), gemma):
        assert drafts_of(source, "auto")[0] == drafts_of(source)[0]
    assert "drafter" not in runtime_of(accel.load(llama, draft="auto")).sources
    with pytest.raises(accel.AccelError, match=r"prediction head of .*: the checkpoint has none"):
        accel.load(llama, draft="mtp")


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3"])
def test_compress_keeps_the_head(headed, kind, tmp_path):
    packed = accel.compress(headed(kind), tmp_path / "p", weights="int8", calibration_tokens=0)
    before, after = (load_file(x / "model.safetensors") for x in (headed(kind), packed))
    names = [
        name
        for name in before
        if name.startswith("mtp.") or (".layers.2." in name and kind == "deepseek_v3")
    ]
    assert len(names) > 10 and all(torch.equal(before[name], after[name]) for name in names)
    assert len(drafts_of(packed)[0]) > 12


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (1, 64), (128, 64)])
def test_an_fp8_head_is_made_dense(headed, tmp_path, rows, columns):
    """By blocks, of which the last is short; by rows; and with one scale."""
    name = "model.layers.2.self_attn.kv_a_proj_with_mqa.weight"
    weight = load_file(headed("deepseek_v3") / "model.safetensors")[name].float()
    scales = 2.0 ** -torch.randint(4, (-(-len(weight) // rows), 64 // columns))
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight)]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    rounded = {name: (codes.float() * spread).bfloat16()}
    packed = {name: codes, f"{name}_scale_inv": scales}
    found = []
    for number, tensors in enumerate((rounded, packed)):
        source = models.changed(
            shutil.copytree(headed("deepseek_v3"), tmp_path / f"{number}"), tensors
        )
        head = PredictionHead.find(Checkpoint.find(source))
        found.append(head.tensor(name))
    assert torch.equal(*found) and len(weight) % 32


def test_a_head_in_a_vision_wrapper_drafts_as_without(headed, tmp_path):
    wrapped = hybrids.with_vision(tmp_path / "wrapped")
    own = load_file(headed("qwen3_5_text") / "model.safetensors")
    models.changed(wrapped, {name: x for name, x in own.items() if name.startswith("mtp.")})
    text = models.changed(
        tiny.save(tiny.plain(wrapped).bfloat16(), tmp_path / "text"),
        {k: x for k, x in own.items() if k.startswith("mtp.")},
    )
    assert drafts_of(wrapped)[0] == drafts_of(text)[0] != {}


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mtp.norm.weight", None, "lacks the tensor mtp.norm.weight"),
        ("mtp.layers.0.self_attn.q_proj.weight", None, "its head lacks self_attn.q_proj"),
        ("mtp.layers.0.mlp.up_proj.weight", torch.zeros(3, 3), r"up_proj.weight is \[3, 3\]"),
        ("mtp.fc.weight", torch.zeros(64, 128, dtype=torch.int8), "quantized, to I8"),
    ],
)
def test_a_damaged_head_is_refused_and_auto_goes_without(headed, tmp_path, name, tensor, message):
    source = models.changed(shutil.copytree(headed("qwen3_5_text"), tmp_path / "m"), {name: tensor})
    with pytest.raises(accel.AccelError, match=message):
        accel.load(source, draft="mtp")
    with pytest.warns(accel.AccelWarning, match=message):
        assert "drafter" not in runtime_of(accel.load(source, draft="auto")).sources


@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_assistant_drafts_as_in_transformers(tmp_path, is_clustered):
    """Only its first round compares: later it also attends to the token that was rejected."""
    source = models.with_assistant(tmp_path / "m", use_ordered_embeddings=is_clustered)
    helper = transformers.AutoModelForCausalLM.from_pretrained(f"{source}-assistant")
    helper.generation_config.num_assistant_tokens = 6
    kind = candidate_generator.SinglePositionMultiTokenCandidateGenerator
    theirs = stock_drafts(kind, tiny.plain(source), assistant_model=helper)
    first = PROMPT.shape[1] + 1
    assert drafts_of(source, f"{source}-assistant")[0][first] == theirs[first]
    assert len(set(theirs[first])) > 2


@both_caches
def test_the_assistant_changes_no_token(gemma, cache):
    assert_lossless(gemma, "mtp", **cache)


@torch.no_grad()
def test_the_assistant_of_a_wrapped_model_sees_its_sliding_window(tmp_path):
    """The anchor stands in the window too, but has no K and V yet."""
    source = models.with_assistant(tmp_path / "m", window=16, is_wrapped=True)
    plain = tiny.plain(source).model.language_model
    helper = transformers.AutoModelForCausalLM.from_pretrained(f"{source}-assistant")
    drafts, ids = drafts_of(source)
    for length, tokens in drafts.items():
        out = plain(ids[:, : length - 1], return_shared_kv_states=True, use_cache=False)
        shared = dict(out.shared_kv_states)
        shared["sliding_attention"] = [x[:, :, -15:] for x in shared["sliding_attention"]]
        x = torch.cat(
            (plain.embed_tokens(ids[:, length - 1 : length]), out.last_hidden_state[:, -1:]), 2
        )
        inputs = {"position_ids": torch.tensor([[length - 1]]), "shared_kv_states": shared}
        assert helper(inputs_embeds=x, **inputs).logits.argmax() == tokens[0]
    assert len(drafts) > 12


def test_a_local_models_name_is_not_looked_up_on_the_hub(gemma, tmp_path, monkeypatch):
    shutil.copytree(gemma, tmp_path / "models/mine")
    monkeypatch.chdir(tmp_path)
    with mock.patch("accel.io.hub.has_file") as asked:
        model = accel.load(tiny.plain("models/mine"), draft="auto")
    assert not asked.called and "drafter" not in runtime_of(model).sources


def test_an_assistant_for_another_model_is_refused(gemma, llama, tmp_path):
    with pytest.raises(accel.AccelError, match=r"does not fit .* model_type is gemma4_text"):
        accel.load(llama, draft=f"{gemma}-assistant")
    other = models.with_assistant(tmp_path / "m", backbone_hidden_size=96)
    with pytest.raises(accel.AccelError, match="backbone_hidden_size is 96, where 64"):
        accel.load(gemma, draft=f"{other}-assistant")
