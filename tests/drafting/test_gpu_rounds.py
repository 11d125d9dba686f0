"""Speculative `generate` on the pretended GPU: the same tokens, with one wait in a round."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.model import runtime_of
from accel.hf.model_drafts import DRAFTS
from accel.hf.picking import BatchPicker
from accel.hf.processors import may_run_ahead
from accel.hf.speculation import Speculation
from drafters.base import DeviceDrafts
from quant import native
from quant.transfers import upload
from tests import tiny
from tests.card import Card
from tests.drafting import test_speculation
from tests.drafting.networks import CONFIGS, METHOD_CONFIGS, saved
from tests.drafting.scripted import alone, draft_with
from tests.drafting.test_speculation import (
    OPTIONS,
    TOKENIZER,
    Recorder,
    encoded,
    generated,
    oracle_for,
    uneven,
)

PROMPTS = ["user: a b a b a\nassistant:", "Hi", "x y x y x y"]
SAMPLING = {"do_sample": True, "temperature": 0.3, "top_k": 20, "top_p": 0.95}
USUAL = {"repetition_penalty": 1.1, "min_new_tokens": 4}


class OnDevice:
    """Leaves an oracle's drafts on the GPU."""

    def __init__(self, oracle, device="cuda"):
        self.oracle, self.device = oracle, torch.device(device)

    def propose(self, requests):
        drafts, width = self.oracle.propose(requests), self.oracle.width
        tokens = [[*draft.tokens, *[0] * width][:width] for draft in drafts.values()]
        tokens = upload(tokens, self.device)
        limits = {row: request.limit for row, request in requests.items()}
        return DeviceDrafts(limits, tokens, torch.ones_like(tokens).float())


def assert_one_wait(rounds):
    assert {tuple(counts.syncs) for counts in rounds} == {("a blocking copy to the host",)}


def on_gpu(inputs):
    return {name: x.cuda() for name, x in inputs.items()}


@pytest.fixture
def watched(monkeypatch):
    """Gives, for a card, a list that gets the counts of each round that captures no graph."""

    def watch(card):
        rounds, stock = [], Speculation._round

        def counted(speculation):
            with card.counting() as counts:
                stock(speculation)
            rounds.extend([] if counts.captures else [counts])

        monkeypatch.setattr(Speculation, "_round", counted)
        return rounds

    return watch


@pytest.fixture(scope="module")
def plain(llama):
    return tiny.plain(llama)


@pytest.fixture
def as_on_a_gpu(monkeypatch, verify_everything):
    """A GPU's rounds on the CPU, which is far quicker than the pretended device."""
    stock = Speculation.__init__

    def init(speculation, model, controller, prompt, processors, *others):
        stock(speculation, model, controller, prompt, processors, *others)
        controller.run_ahead_of(model.device)
        if all(map(may_run_ahead, processors)):
            speculation._picker = BatchPicker(prompt, processors, speculation._sampler)

    monkeypatch.setattr(Speculation, "__init__", init)


MORE_OPTIONS = OPTIONS | {
    "bad phrases": {"bad_words_ids": [[a, b] for a in range(0, 300, 2) for b in range(0, 300, 3)]},
    "length penalty": {"exponential_decay_length_penalty": (9, 1.2)},
    "minimum of all": {"eos_token_id": [*range(150)], "min_length": 130, "max_new_tokens": 130},
    "cut-offs": {"do_sample": True, "typical_p": 0.9, "epsilon_cutoff": 1e-3, "eta_cutoff": 1e-3},
    "penalty past a length": {"logits_processor": [RepetitionPenaltyLogitsProcessor(9.0, 130)]},
}


@pytest.mark.parametrize("options", MORE_OPTIONS.values(), ids=MORE_OPTIONS)
@pytest.mark.parametrize("rows", [1, 3])
def test_options_apply_to_all_slots_at_once(llama, plain, as_on_a_gpu, rows, options):
    inputs, model = encoded(test_speculation.PROMPTS[:rows]), accel.load(llama, device="cpu")
    expected = generated(plain, inputs, **options)
    drafter = OnDevice(oracle_for(expected, inputs, 9, uneven), model.device)
    assert torch.equal(generated(draft_with(model, drafter), inputs, **options), expected)
    assert accel.stats(model).accepted_tokens > 0


@pytest.mark.usefixtures("verify_everything")
@pytest.mark.slow
class TestWithValues:
    @pytest.fixture(autouse=True)
    def without_triton(self, monkeypatch):
        """The interpreter is slow, and these are about what comes after the logits."""
        monkeypatch.setattr("accel.runtime.devices.warn", lambda _: None)
        with native.use_backend(native.REFERENCE):
            yield

    def test_records_stream_and_cache_hold_the_real_tokens(self, llama, plain):
        inputs, ours, theirs = encoded(PROMPTS), Recorder(), Recorder()
        options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        options |= {"max_new_tokens": 7, "eos_token_id": None, "repetition_penalty": 1.5}
        expected = generated(plain, inputs, streamer=theirs, **options)
        with Card():
            drafter = OnDevice(oracle_for(expected, inputs, 5, uneven))
            model = draft_with(accel.load(llama, dtype="float32"), drafter)
            output = generated(model, on_gpu(inputs), streamer=ours, **options)
            for name in ("scores", "logits"):
                assert (
                    tiny.error(torch.stack(output[name]).cpu(), torch.stack(expected[name])) < 1e-4
                )
            cache = output[CACHE_KEYWORD]
            logged = cache.log.read(0, cache.store.lengths[0])[0]
        assert vars(ours) == vars(theirs)
        assert logged.tolist() == expected.sequences[0, :-1].tolist()

    def test_a_users_own_rules_see_only_committed_tokens_on_the_device(self, llama, plain):
        def run(model, inputs):
            def processor(ids, scores):
                seen.append(("processor", ids.device == scores.device, ids.tolist()))
                return scores

            def criterion(ids, scores):
                seen.append(("criterion", ids.device == inputs["input_ids"].device, ids.tolist()))
                return ids[:, -1] < 0

            seen, rules = [], {"logits_processor": [processor], "stopping_criteria": [criterion]}
            return generated(model, inputs, max_new_tokens=12, **rules), seen

        inputs = encoded(PROMPTS[:1])
        expected, seen = run(plain, inputs)
        with Card():
            drafter = OnDevice(oracle_for(expected, inputs, 5, lambda _, slot: slot == 2))
            model = draft_with(accel.load(llama, dtype="float32"), drafter)
            assert run(model, on_gpu(inputs))[1] == seen
        assert accel.stats(model).accepted_tokens > 0

    def test_scores_that_allow_no_token_are_an_error(self, llama):
        with Card(), pytest.raises(ValueError, match="allow no token"):
            model, banned = accel.load(llama, dtype="float32", draft="lookup"), [*range(300)]
            generated(model, on_gpu(encoded(PROMPTS)), do_sample=True, suppress_tokens=banned)


@pytest.mark.parametrize(("rows", "options"), [(1, SAMPLING), (2, USUAL)])
@pytest.mark.slow
def test_a_block_drafter_and_lookup_change_no_token(llama, plain, trained, watched, rows, options):
    inputs, folder = encoded(PROMPTS[:rows]), trained("llama")
    # Long enough to repeat itself, so that some draft is right however the training rounded.
    options = options | {"max_new_tokens": 32}
    expected = generated(plain, inputs, **options)
    with Card() as card:
        model, rounds = accel.load(llama, dtype="float32", draft=folder), watched(card)
        runtime_of(model).estimates.ignores_cost = True
        actual = generated(model, on_gpu(inputs), **options)
        assert actual.tolist() == expected.tolist()
    assert_one_wait(rounds)
    stats = accel.stats(model)
    assert stats.accepted_tokens > 0
    assert min(stats.prompt_seconds, stats.drafts.draft_seconds, stats.drafts.verify_seconds) > 0
    assert stats.decode_seconds > stats.drafts.draft_seconds + stats.drafts.verify_seconds


def rounds_without_values(source, draft, watched, rows, options):
    """Every token is 0 here, so lookup always has a draft, and all drafts are accepted."""
    with Card(has_values=False) as card:
        model, rounds = accel.load(source, dtype="bfloat16", draft=draft), watched(card)
        model = model if draft == "lookup" else alone(model)
        ids = torch.zeros(rows, 9, dtype=torch.long).cuda()
        mask = (torch.arange(9) >= torch.arange(rows)[:, None] % 3).long().cuda()
        model.generate(ids, attention_mask=mask, max_new_tokens=100, streamer=Recorder(), **options)
    assert accel.stats(model).accepted_tokens > 0
    return rounds


@pytest.mark.parametrize("options", [{}, SAMPLING | USUAL], ids=["greedy", "sampled"])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", ["lookup", "mlp head", "dspine", "dedit, hybrid"])
@pytest.mark.slow
def test_a_round_waits_once(llama, tmp_path, watched, name, rows, options):
    draft = name if name == "lookup" else saved(tmp_path, (CONFIGS | METHOD_CONFIGS)[name])
    rounds = rounds_without_values(llama, draft, watched, rows, options)
    assert_one_wait(rounds)
    # The last round may have room for no draft, and then replays the model alone.
    replays, drafting = (1, rounds) if name == "lookup" else (2, rounds[:-1])
    assert {len(counts.replays) for counts in drafting} == {replays}


@pytest.mark.slow
def test_a_second_answer_captures_nothing(llama, tmp_path, verify_everything):
    folder = saved(tmp_path, CONFIGS["mlp head"])
    with Card(has_values=False) as card:
        model = alone(accel.load(llama, dtype="bfloat16", draft=folder))
        for _ in range(2):
            with card.counting() as counts:
                model.generate(torch.zeros(1, 9, dtype=torch.long).cuda(), max_new_tokens=11)
    assert counts.replays and not counts.captures


@pytest.mark.slow
def test_stop_strings_need_no_wait_of_their_own(llama, watched):
    options = {"stop_strings": "never", "tokenizer": TOKENIZER}
    rounds = rounds_without_values(llama, "lookup", watched, 2, options)
    assert_one_wait(rounds)


@pytest.mark.slow
def test_a_rounds_launches_do_not_grow_with_the_batch(llama, tmp_path, watched, verify_everything):
    folder = saved(tmp_path, CONFIGS["mlp head"])
    few = rounds_without_values(llama, folder, watched, 2, SAMPLING | USUAL)[5]
    many = rounds_without_values(llama, folder, watched, 16, SAMPLING | USUAL)[5]
    assert (few.operators, few.uploads) == (many.operators, many.uploads)


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.slow
def test_fewer_bits_draft_all_rows_at_once(llama, tmp_path, watched, options):
    folder = accel.compress(
        llama, tmp_path / "rrq", weights="rrq", calibration_tokens=0, device="cpu"
    )
    rounds = rounds_without_values(folder, "rrq6", watched, 3, options)
    assert_one_wait(rounds)
    assert max(len(counts.replays) for counts in rounds) == DRAFTS + 1
