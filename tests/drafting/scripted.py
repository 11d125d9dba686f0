"""Drafters that know the answer."""

import torch

from accel.hf.model import runtime_of
from drafters.base import Draft, Noise
from drafters.control.estimates import Estimates
from tests import tiny


class Oracle:
    """Drafts `answers[row]`, which start with the unpadded prompt, but for the `wrong` slots."""

    def __init__(self, answers, width=31, wrong=lambda row, slot: False):
        self.answers, self.width, self.wrong = answers, width, wrong

    def propose(self, requests):
        drafts = {}
        for row, request in requests.items():
            count = min(self.width, request.limit)
            known = [*self.answers[row][len(request.context) :], *[1] * count][:count]
            tokens = [(t + self.wrong(row, slot)) % tiny.VOCABULARY for slot, t in enumerate(known)]
            drafts[row] = Draft(tokens, [1.0] * count)
        return drafts


def pick_by_functions(monkeypatch):
    """Lets a request's `pick` be any function of a slot and its logits `[vocabulary]`."""

    class Scripted:
        def __init__(self, requests):
            self.requests = requests

        def choose(self, logits, ids, first):
            columns = torch.zeros(logits.shape[:2], dtype=torch.long)
            for row, request in enumerate(self.requests):
                for at, (scores, tokens) in enumerate(zip(logits[row], ids[row], strict=True)):
                    whole = torch.full((tiny.VOCABULARY,), -torch.inf)
                    token = request.pick(
                        first + at, whole.scatter_reduce(0, tokens, scores, "amax")
                    )
                    columns[row, at] = (tokens == token).nonzero()[0, 0]
            return columns

    monkeypatch.setattr(Noise, "of", lambda asked, *_: asked[0].pick and Scripted(asked))


def draft_with(model, drafter):
    runtime = runtime_of(model)
    runtime.sources = {"test": lambda: drafter} if drafter else {}
    runtime.estimates = Estimates()
    return model


def alone(model):
    """The drafter without lookup, and without the clock."""
    runtime = runtime_of(model)
    runtime.sources.pop("lookup")
    runtime.estimates = Estimates(ignores_cost=True)
    return model
