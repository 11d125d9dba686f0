"""The parts of training: answers, losses, the optimizer and the loop."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.data import built_in, prompts
from accel.data.samples import Sample
from accel.hf.answers import answer
from accel.io import drafter_files
from accel.io.checkpoint import Checkpoint
from accel.train.offline import questions
from bench.speed import diagnosis
from drafters.train import losses
from drafters.train.examples import top_logits
from drafters.train.optimizer import Soap
from drafters.train.scoring import Scores
from tests import tiny
from tests.drafting.networks import overfitted
from tests.drafting.scripted import alone

pytestmark = pytest.mark.slow

TOKENIZER = tiny.tokenizer()


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_d11_examples_hold_the_ids_that_are_served(checkpoint, name):
    model, plain = accel.load(checkpoint(name), device="cpu"), tiny.plain(checkpoint(name))
    asked = [prompts.encode_prompt(TOKENIZER, text) for text in ("Hi", "A longer one. " * 7, "Hm")]
    for prompt, example in zip(asked, answer(model, asked, [0], 30), strict=True):
        served = plain.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
        assert example.tokens.tolist() == served[0].tolist()
        assert example.prompt_length == len(prompt)
        output = plain(served[:, :-1], output_hidden_states=True)
        assert tiny.error(example.features[:, 0].float(), output.hidden_states[1][0]) < 0.005
        teacher = output.logits[0, len(prompt) - 1 :].topk(8).values
        assert_close(example.teacher_logits, teacher, atol=1e-3, rtol=0)


def test_the_quick_top_k_is_torchs():
    logits = torch.randn(5, 4096)
    assert_close(top_logits(logits), tuple(logits.topk(8)))


def test_held_out_prompts_are_never_trained_on_and_repeats_are_sampled():
    samples = [Sample(f"Question {n % 20}") for n in range(40)]
    held_out, others = questions.split(TOKENIZER, samples, 0, 100, seed=0)
    asked = list(itertools.islice(others, 50))
    assert len(held_out) == 2
    assert not {q.ids for q in held_out} & {q.ids for q in asked}
    assert [q.is_repeat for q in asked] == [False] * 18 + [True] * 32


def test_built_in_prompts_are_filled_in_and_varied():
    texts = list(itertools.islice(built_in.prompts(0), 2000))
    assert len(set(texts)) > 1990
    assert not any("{" in text for text in texts)


def test_the_losses_weigh_slots_as_their_papers_do():
    logits = torch.tensor([[2.0, 0], [2, 0], [2, 0], [2, 0]])[None]
    labels, right, wrong = (
        torch.tensor([[0, 1, 0, -1]]),
        math.log1p(math.e**-2),
        math.log1p(math.e**2),
    )
    scores = Scores(logits, labels, torch.tensor([0, 1, -1]).expand(1, 4, 3), torch.zeros(1, 4, 3))
    weights = [math.exp(-slot / 2.5) for slot in range(3)]
    decayed = (weights[0] * right + weights[1] * wrong + weights[2] * right) / sum(weights)
    expected = {
        "ce": decayed,
        "auf": (right + wrong) / 2,
        "distill": (decayed + (right + wrong) / 2) / 2,
    }
    assert {k: float(losses.loss_of(scores, k, 0.5)) for k in expected} == pytest.approx(expected)
    assert float(losses.loss_of(scores, "auf", 0.0)) == pytest.approx(decayed)


def test_the_optimizer_beats_adam_on_correlated_inputs():
    inputs = (
        torch.randn(512, 32) * torch.logspace(0, -2, 32) @ torch.linalg.qr(torch.randn(32, 32)).Q
    )
    targets = inputs @ torch.randn(32, 8)

    def final_loss(make_step):
        weight = torch.nn.Parameter(torch.zeros(8, 32))
        step = make_step(weight)
        for number in range(1, 151):
            (loss := (inputs @ weight.T - targets).square().mean()).backward()
            step(number)
        return float(loss.detach())

    def adam(weight):
        optimizer = torch.optim.AdamW([weight], 0.03, (0.9, 0.99), weight_decay=0.05)
        return lambda _: (optimizer.step(), optimizer.zero_grad())

    def soap(weight):
        optimizer = Soap({"weight": weight})
        return lambda number: optimizer.step(number, 0.03)

    assert final_loss(soap) < final_loss(adam)


@pytest.mark.parametrize("markov", [False, True])
def test_d12_an_overfitted_drafter_is_accepted_after_export(llama, tmp_path, markov, monkeypatch):
    """The target's embeddings are tied."""
    target, model = Checkpoint.find(llama), accel.load(llama, device="cpu")
    asked = tiny.ids(8, 6).tolist()
    shape = overfitted(tmp_path, target, model, asked, 25, markov)

    drafting = alone(accel.load(llama, draft=tmp_path, device="cpu"))
    drafting.generate(torch.tensor(asked), max_new_tokens=25)
    record = accel.stats(drafting).drafts
    assert record.tokens / record.rounds > 0.85 * (shape.drafts + 1)

    # A Markov head hides much of a wrong layout, since it sees the true token before each slot.
    if not markov:
        monkeypatch.setattr(diagnosis, "ANSWER_TOKENS", 25)
        files = drafter_files.DrafterFiles.find(tmp_path)
        assert diagnosis.diagnose(files, target, model, asked) is None
        misread = replace(files, shape=replace(files.shape, is_shifted=True))
        assert diagnosis.diagnose(misread, target, model, asked)["cause"] == "layout"
