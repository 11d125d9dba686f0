"""`generate` with a block drafter: the same output, in fewer passes."""

from collections import Counter
from itertools import product

import pytest
import torch

import accel
from accel.data import prompts
from accel.hf.answers import answer
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.model import runtime_of
from accel.hf.runtime import tables_of
from accel.io.drafter_files import DrafterFiles
from bench.core import tasks
from drafters.control.estimates import Estimates
from drafters.train.scoring import DraftScorer
from tests import tiny
from tests.conftest import SMOL
from tests.drafting.networks import CONFIGS, METHOD_CONFIGS, saved
from tests.drafting.scripted import alone, whole_chains
from tests.drafting.test_sampling import fits
from tests.drafting.test_speculation import PROMPTS, encoded, generated

EVERY = CONFIGS | METHOD_CONFIGS
CHATS = [f"user: {prompt}\nassistant:" for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3, "top_k": 20}])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_a_batch_gets_transformers_tokens(checkpoint, trained, name, options):
    model, inputs = alone(accel.load(checkpoint(name), draft=trained(name))), encoded(CHATS)
    expected = generated(tiny.plain(checkpoint(name)), inputs, **options)
    assert torch.equal(generated(model, inputs, **options), expected)
    assert accel.stats(model).accepted_tokens > 0


@pytest.mark.parametrize("config", EVERY.values(), ids=EVERY)
def test_a_useless_drafter_changes_nothing(llama, tmp_path, config, monkeypatch, verify_everything):
    monkeypatch.setattr("drafters.control.forest.NEGLIGIBLE_CHANCE", 0)
    model, inputs = accel.load(llama, draft=saved(tmp_path, config)), encoded()
    assert torch.equal(generated(alone(model), inputs), generated(tiny.plain(llama), inputs))
    assert accel.stats(model).drafted_tokens > 50


def test_packed_pages_and_later_turns_go_with_it(llama, trained):
    def chat(draft):
        model, ids = accel.load(llama, kv="int4", recent=8, draft=draft), tiny.ids(1, 30)
        model = alone(model) if draft else model
        keeping = {CACHE_KEYWORD: accel.new_cache(model), "max_new_tokens": 30}
        for _ in range(2):
            ids = torch.cat((model.generate(ids, **keeping), torch.tensor([[7, 8]])), 1)
        return ids, accel.stats(model).accepted_tokens

    folder = trained("llama")
    torch.manual_seed(0)
    expected, _ = chat(None)
    torch.manual_seed(0)
    actual, accepted = chat(folder)
    assert torch.equal(actual, expected)
    assert accepted > 0


@pytest.mark.parametrize("name", ["mlp head", *METHOD_CONFIGS])
@pytest.mark.slow
def test_sampling_keeps_the_joint_distribution(
    llama, tmp_path, monkeypatch, verify_everything, name
):
    monkeypatch.setattr("drafters.control.forest.NEGLIGIBLE_CHANCE", 0)
    prompt, outcomes = torch.tensor([[1, 2]]), torch.tensor(list(product(range(3), repeat=3)))
    logits = tiny.plain(llama)(torch.cat((prompt.expand(27, -1), outcomes), 1)).logits[:, 1:-1, :3]
    chances = logits.softmax(-1).gather(2, outcomes[..., None]).prod(1).flatten()
    expected = dict(zip(map(tuple, outcomes.tolist()), chances.tolist(), strict=True))

    (saved(tmp_path, EVERY[name]) / "draft_vocabulary.json").write_text('{"ids": [0]}')
    model, counts = alone(accel.load(llama, draft=tmp_path)), Counter()
    options = {"do_sample": True, "suppress_tokens": list(range(3, 300)), "max_new_tokens": 3}
    for _ in range(30):
        ids = model.generate(prompt, num_return_sequences=100, **options)
        counts.update(map(tuple, ids[:, 2:].tolist()))
    assert 0 < accel.stats(model).accepted_tokens < accel.stats(model).drafted_tokens
    assert fits(counts, expected)


def test_decoding_accepts_what_training_reports(llama, trained):
    files = DrafterFiles.find(trained("llama"))
    model = alone(accel.load(llama, draft=files.folder))
    prompt = prompts.encode_prompt(tiny.tokenizer(), "What is a tide?")
    (example,) = answer(model, [prompt], files.shape.layer_ids, 40)
    network, tables = files.load(*tables_of(model))
    rounds = DraftScorer(network.float(), tables).accepted(example)
    with whole_chains():
        model.generate(torch.tensor([prompt]), max_new_tokens=40)
    assert (accel.stats(model).drafts.rounds, accel.stats(model).accepted_tokens) == (
        len(rounds),
        sum(rounds),
    )
    assert sum(rounds) > 0
    alone(model).generate(torch.tensor([prompt]), max_new_tokens=40)
    assert accel.stats(model).drafts.rounds < len(rounds)


class TestTheShippedDrafter:
    @pytest.fixture(scope="class")
    @classmethod
    def ask(cls, smol):
        model = accel.load(SMOL, draft="auto", device="cpu")
        runtime, sources = runtime_of(model), runtime_of(model).sources

        def ask(text, tokens):
            """The record of an answer that is the same as without drafts."""
            ids, answers = torch.tensor([prompts.encode_prompt(smol.tokenizer, text)]), []
            for runtime.sources in ({}, sources):
                runtime.estimates = Estimates(ignores_cost=True)
                answers.append(model.generate(ids, max_new_tokens=tokens, do_sample=False))
            assert torch.equal(*answers)
            return accel.stats(model).drafts

        return ask

    @staticmethod
    def accepted(record, *sources):
        return sum(count for (own, _), count in record.accepted.items() if own in sources)

    def test_d15_each_round_takes_the_better_source(self, ask):
        edit, prose = ask(tasks.EDITS[0], 80), ask(tasks.PROSE[1], 80)
        assert self.accepted(edit, "lookup", "ngram") > 2 * self.accepted(edit, "drafter")
        assert self.accepted(prose, "drafter") > 2 * self.accepted(prose, "lookup", "ngram")

    @pytest.mark.parametrize("filler", [5, 20, 80])
    def test_d10_acceptance_holds_behind_filler(self, ask, filler):
        """It was trained on about 260 tokens at a time, and a line here has 13."""
        lines = [f"Line {n} of this notice is left blank on purpose." for n in range(filler)]
        record = ask("\n".join([*lines, tasks.MATHS[0], "Work it out step by step."]), 48)
        assert min(record.rounds_at) > 13 * filler
        assert self.accepted(record, "drafter") > 0.25 * record.verified["drafter", 0] > 0
