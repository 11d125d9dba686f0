"""These fixtures stand for what users have stored. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch

import accel
from tests.drafting.scripted import alone
from tests.self_drafting.checks import recorded_drafts

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
OWN = FIXTURES / "self-drafting"


def observed(name):
    """A drafter's first drafts, or the text with early exits."""
    prompt, options = torch.arange(40, 52)[None], {"max_new_tokens": 12, "eos_token_id": None}
    if name == "tide":
        return accel.load(OWN / name).generate(prompt, **options)[0, 12:].tolist()
    with recorded_drafts() as drafts:
        alone(accel.load(FIXTURES / "base", draft=OWN / name)).generate(prompt, **options)
    return list(drafts.values())[:3]


@pytest.mark.parametrize("name", ["adamtp", "sbd", "tide"])
def test_version_1_still_gives_what_it_gave(name):
    assert observed(name) == json.loads((OWN / "expected.json").read_text())[name]
