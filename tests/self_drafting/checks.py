"""What every lossless source must pass."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import accel
from drafters.control.controller import Controller
from tests.drafting.scripted import alone, whole_chains
from tests.drafting.test_speculation import encoded, generated
from tests.self_drafting import models

# Within the default window, a short text would never be read from its codes.
INT4 = {"kv": "int4", "recent": 8}
both_caches = pytest.mark.parametrize("cache", [{}, INT4], ids=["exact", "int4"])


def assert_lossless(source, draft, **options):
    """Greedy and seeded, in a padded batch: alone with every draft verified, and beside n-grams."""
    plain = accel.load(source, device="cpu", early_exit="none", draft="none", **options)
    model = accel.load(source, device="cpu", draft=draft, **options)
    ways = [{}, {"do_sample": True, "temperature": 0.7}]
    expected = [generated(plain, encoded(), **way) for way in ways]
    for way, ids in zip(ways, expected, strict=True):
        assert torch.equal(generated(model, encoded(), **way), ids)
    with mock.patch("drafters.control.calibration.Factor.add"):
        for way, ids in zip(ways, expected, strict=True):
            with mock.patch("drafters.control.forest.NEGLIGIBLE_CHANCE", 1e-5):
                assert torch.equal(generated(alone(model), encoded(), **way), ids)
            assert accel.stats(model).drafted_tokens > 10


def acceptance(model):
    """The share of its chains' tokens that are accepted, on the prompts that it has learnt."""
    with whole_chains():
        alone(model).generate(torch.tensor(models.prompts()), max_new_tokens=models.ANSWER_TOKENS)
    return accel.stats(model).accepted_tokens / accel.stats(model).drafted_tokens


@contextmanager
def recorded_drafts():
    """Gives a dictionary that gets each verified chain, by its row and that row's length."""
    found = {}
    with whole_chains():
        plan = Controller.plan

        def recording(controller, requests, *more):
            trees = plan(controller, requests, *more)
            found.update({(k, len(requests[k].context)): list(x.tokens) for k, x in trees.items()})
            return trees

        with mock.patch.object(Controller, "plan", recording):
            yield found
