"""SmolLM2-135M's real weights, from the Hugging Face Hub."""

import pytest
import torch

import accel
from accel.data import prompts
from accel.utils.progress import silent
from bench.core import disk_cache, passages, tasks
from bench.core.candidates import candidates
from bench.engines.scoring import Scorer, cases_of
from bench.quality import divergence, needles
from tests.conftest import SMOL


@pytest.fixture(scope="module")
def packed(smol_int2):
    """INT4 and INT2, on the transforms that `accel compress` makes by default."""
    return candidates([str(smol_int2)], {"kv": ["int4", "int2"], "sinks": 4, "recent": 32})


def test_exact_greedy_tokens_equal_transformers_float32(smol):
    ids = torch.tensor([prompts.encode_prompt(smol.tokenizer, "Why is the sky blue?")])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 100, "do_sample": False}
    expected = smol.load_plain(torch.float32).generate(ids, **options)
    assert torch.equal(accel.load(SMOL, device="cpu").generate(ids, **options), expected)


def test_lookup_copies_an_edit_in_few_passes_and_changes_nothing(smol, monkeypatch):
    # The cost table keeps its first values, so that the passes do not depend on timing.
    monkeypatch.setattr("drafters.control.costs.CostCurve.learn", lambda *_: None)
    ids = torch.tensor([prompts.encode_prompt(smol.tokenizer, tasks.EDITS[0])])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 100, "do_sample": False}
    model = accel.load(SMOL, draft="lookup", device="cpu")
    expected = smol.load_plain(torch.float32).generate(ids, **options)
    assert torch.equal(model.generate(ids, **options), expected)
    assert accel.stats(model).target_passes < accel.stats(model).new_tokens / 2


def test_kl_is_within_its_limits_near_and_far(packed):
    cases = cases_of(packed[0], passages.texts(), 2, 512, 256, [0, 7000])
    with disk_cache.opened(None, packed[0].checkpoint) as cache:
        rows = divergence.divergence(packed, [], Scorer(packed[0], cases, cache, silent)).rows
    for row, limit in zip(rows, (0.01, 0.01, 0.16, 0.16), strict=True):
        assert limit / 10 < row["kl"] <= limit


def test_a_planted_fact_survives_packing(packed):
    rows = needles.recall(packed, "prose", passages.language_reference(), 600, 4, silent).rows
    dense, int4, int2 = (row["found"] for row in rows)
    assert dense == int4 == 4
    assert int2 >= 3
