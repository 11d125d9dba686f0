from collections import Counter

import pytest


def widest(picker, chances, rows):
    return Counter({row: len(own) for row, own in chances.items()})


@pytest.fixture
def verify_everything(monkeypatch):
    """Takes timing out of the tests, and makes even hopeless drafts reach the model."""
    monkeypatch.setattr("drafters.control.estimates.HitRate.add", lambda *_: None)
    monkeypatch.setattr("drafters.control.accounts.Account.charge", lambda *_: None)
    monkeypatch.setattr("drafters.control.widths.WidthPicker.pick", widest)
