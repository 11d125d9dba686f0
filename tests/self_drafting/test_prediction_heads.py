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
from tests.self_drafting.checks import assert_lossless, recorded_drafts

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


@pytest.mark.parametrize("kv", ["exact", "int4"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v3"])
def test_a_head_changes_no_token(headed, kind, kv):
    assert_lossless(headed(kind), "mtp", kv=kv)


def test_auto_takes_a_head_or_an_assistant_where_there_is_one(headed, gemma, llama):
    for source in (headed("glm4_moe"), gemma):
        assert drafts_of(source, "auto")[0] == drafts_of(source)[0]
    assert "drafter" not in runtime_of(accel.load(llama, draft="auto")).sources
    with pytest.raises(accel.AccelError, match="it has no prediction head"):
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


def test_an_fp8_head_is_made_dense(headed, tmp_path):
    source = shutil.copytree(headed("deepseek_v3"), tmp_path / "m")
    name = "model.layers.2.self_attn.o_proj.weight"
    weight = load_file(source / "model.safetensors")[name].float()
    scales = 2.0 ** -torch.arange(2 * len(weight.T) // 48 + 2).remainder(3)[
        : 2 * -(-weight.shape[1] // 48)
    ].view(2, -1)
    spread = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[
        : len(weight), : weight.shape[1]
    ]
    models.changed(
        source, {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    )
    checkpoint = Checkpoint.find(source)
    checkpoint.config.quantization_config = {"weight_block_size": [48, 48]}
    assert 0 < tiny.error(PredictionHead.find(checkpoint).tensor(name).float(), weight) < 0.04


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


@pytest.mark.parametrize("options", [{}, {"kv": "int4"}])
def test_the_assistant_changes_no_token(gemma, options):
    assert_lossless(gemma, "mtp", **options)


def test_an_assistant_for_another_model_is_refused(gemma, llama, tmp_path):
    with pytest.raises(accel.AccelError, match=r"does not fit .* model_type is gemma4_text"):
        accel.load(llama, draft=f"{gemma}-assistant")
    other = models.with_assistant(tmp_path / "m", backbone_hidden_size=96)
    with pytest.raises(accel.AccelError, match="backbone_hidden_size is 96, where 64"):
        accel.load(gemma, draft=f"{other}-assistant")
