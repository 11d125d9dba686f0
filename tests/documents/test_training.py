"""`compress(documents=...)`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import accel
from accel.compression.documents import distillation, students
from accel.compression.documents.passes import Passes
from accel.compression.parts import describe, open_bundle
from accel.compression.stages.documents import DocumentsPart
from accel.data import document_sets
from accel.data.document_sets import DocumentSet, Question, SetWriter
from accel.data.framing import encode_document, frame
from accel.hf.document_adapters import install
from accel.hf.observed import ObservedTransformer
from bench.quality.needles import KINDS
from tests import tiny
from tests.tiny import error, forward

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


def passes_of(model):
    return Passes(ObservedTransformer(model).target("training"))


@pytest.fixture
def in_float32(monkeypatch):
    for module in ("accel.compression.documents.distillation", "drafters.self_drafting.lora"):
        monkeypatch.setattr(f"{module}.multiplies_bfloat16", lambda device: False)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("method", ["attuner", "comem"])
@torch.no_grad()
def test_the_student_is_what_runs_later(checkpoint, tmp_path, in_float32, name, method):
    model, tokenizer = accel.load(checkpoint(name)), tiny.tokenizer()
    passes, texts = passes_of(model), ["One document, of more than sixteen bytes.", "Two."]
    is_comem = method == "comem"
    student = students.CoMem(passes, None, 1) if is_comem else students.Attuner(passes, None, 10**7)
    for parameter in student.parameters():
        parameter.copy_((0.1 * torch.randn_like(parameter)).bfloat16())
    part = DocumentsPart(method, int(is_comem), DocumentsPart.named(student.adapters()))
    install(model, part)
    model._accel.parts = type(model._accel.parts)(model._accel.parts.kv, documents=part)
    start, asked = frame(tokenizer, "Which?")
    parts = [encode_document(tokenizer, text) for text in texts]
    questions = [Question(asked[::-1], 2), Question(asked, len(asked) - 1)]
    given = DocumentSet(start, parts, questions)
    found = passes.log_probs(student(given), questions)[3:]
    if is_comem:
        (memory := accel.DocumentMemory(model, tokenizer, tmp_path)).add(texts)
        cache = memory.recall("Which?").cache
    else:
        cache = accel.DocumentCache(model, tmp_path).compose([start, *parts])
    expected = forward(model, torch.tensor([asked]), cache)[0].log_softmax(1)
    assert (found - expected).abs().max() < 0.05
    taught = distillation._taught(passes, given)[3:]
    whole = model(torch.tensor([[*start, *parts[0], *parts[1], *asked]])).logits[0, -len(asked) :]
    assert (taught - whole.log_softmax(1)).abs().max() < 0.05 < (found - taught).abs().max() / 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["attuner", "comem"])
def test_training_lowers_the_loss_on_held_out_text(llama, tmp_path, monkeypatch, method):
    monkeypatch.setattr(distillation, "MOST_STEPS", 120)
    folder = accel.compress(llama, tmp_path / "b", documents=method, kv="int8")
    entry = describe(open_bundle(folder))["documents"]
    figures = entry["training"]
    assert entry["method"] == method and figures["steps"] >= 120
    before, after = (
        figures[f"held_out_kl{when}"]
        + distillation.TRUTH_WEIGHT * figures[f"held_out_fact_loss{when}"]
        for when in ("_before", "")
    )
    assert after < 0.95 * before


def test_a_model_without_a_tokenizer_trains_and_saves_its_adapters(tmp_path):
    tiny.model(max_position_embeddings=128).save_pretrained(tmp_path / "m")
    folder = accel.compress(
        tmp_path / "m", tmp_path / "b", documents="attuner", document_minutes=0.01
    )
    accel.load(folder).save_pretrained(tmp_path / "saved")
    parts = (accel.load(x)._accel.parts.documents for x in (folder, tmp_path / "saved"))
    assert len({part.digest for part in parts}) == 1


def test_attuner_stays_under_a_thousandth_of_the_parameters(llama):
    student = students.Attuner(passes_of(accel.load(llama)), None, 1_999_999)
    assert sum(x.numel() for x in student.parameters()) == 2 * 2 * 2 * (72 + 128)


def test_sets_have_distractors_and_none_of_the_benchmarks_questions():
    tokenizer = tiny.tokenizer()
    pieces = [tokenizer("Some plain words make one sentence of the text here. " * 9).input_ids]
    start, documents, questions = SetWriter(tokenizer, pieces).draw(400, 16, 1 << 16)
    assert tokenizer.decode(start) == "user: " and len(documents) > 1 and len(questions) == 16
    assert not any(kind in " ".join(fact) for kind in KINDS for fact in document_sets.FACTS)
    assert not any(question.startswith("What is the {kind}") for _, question in document_sets.FACTS)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"document_minutes": 1}, "applies to documents="),
        ("llama", {"documents": "attuner", "document_split": 1}, "applies to documents='comem'"),
        ("llama", {"documents": "comem", "document_split": 2}, "leaves none"),
        ("llama", {"documents": "attuner", "evict": "kvzap"}, "does not go with evict"),
        ("gpt2", {"documents": "attuner"}, "needs a model like Llama"),
    ],
)
def test_what_cannot_be_trained_is_refused_at_once(checkpoint, tmp_path, name, options, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.compress(checkpoint(name), tmp_path / "b", **options)


def test_attuner_needs_its_bundle(llama):
    with pytest.raises(accel.AccelError, match="--documents attuner"):
        accel.load(llama, documents="attuner")


@pytest.mark.parametrize("method", ["attuner", "comem"])
def test_version_1_opens(tmp_path, method):
    model = accel.load(FIXTURES / "documents" / method, base=FIXTURES / "base")
    if method == "comem":
        (memory := accel.DocumentMemory(model, tiny.tokenizer(), tmp_path)).add(["One.", "Two."])
        cache = memory.recall("Which?").cache
    else:
        cache = accel.DocumentCache(model, tmp_path).compose(list(torch.arange(90).view(3, 30)))
    expected = load_file(FIXTURES / "documents/expected.safetensors")[method]
    assert cache.is_adapted and error(forward(model, torch.arange(4)[None], cache), expected) < 2e-3
