"""Drafters that know the answer."""

from contextlib import contextmanager
from unittest import mock

import torch

from accel.hf.model import runtime_of
from drafters.base import Draft, Noise
from drafters.block_drafter.drafting import RowDrafter
from drafters.control.controller import Controller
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


class Decoys:
    """Offers the next of `answers[row]` between two wrong tokens, of which one seems likelier.

    The wrong ones have children too. So trees branch, and the accepted path's rows have to move.
    """

    def __init__(self, answers):
        self.answers = answers

    def propose(self, requests):
        return {row: _Decoyed(self.answers[row][len(r.context) :]) for row, r in requests.items()}


class _Decoyed:
    def __init__(self, rest):
        self.rest = tuple(rest)

    def children(self, path):
        right = (*self.rest, *[1] * 32)[len(path)]
        if path != self.rest[: len(path)]:
            return [(right, 0.1)]
        return [((right + 1) % tiny.PAD, 0.46), (right, 0.45), ((right + 2) % tiny.PAD, 0.05)]


def best_path(proposal, limit=31):
    """The `Draft` that takes each node's first child."""
    path, confidences = (), []
    while len(path) < limit and (children := proposal.children(path)):
        path = (*path, children[0][0])
        confidences.append(children[0][1])
    return Draft(list(path), confidences)


@contextmanager
def whole_chains():
    """Each round verifies the sources' own best path to its end, and learns nothing."""
    plan = Controller.plan
    with (
        mock.patch("drafters.control.forest.NEGLIGIBLE_CHANCE", 0),
        mock.patch("drafters.control.calibration.Factor.add"),
        mock.patch.object(Controller, "plan", lambda own, asked, *_: plan(own, asked, False)),
    ):
        yield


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

        def perturb(self, logits, ids, first):
            return logits

    def without_the_kernel(drafter, requests, stock=RowDrafter._draft):
        chooser, is_scripted = drafter._source.chooser, any(r.pick for r in requests.values())
        with mock.patch.object(chooser, "markov", None if is_scripted else chooser.markov):
            return stock(drafter, requests)

    monkeypatch.setattr(RowDrafter, "_draft", without_the_kernel)
    monkeypatch.setattr(Noise, "of", lambda asked, *_: asked[0].pick and Scripted(asked))


def draft_with(model, drafter):
    runtime = runtime_of(model)
    runtime.sources = {"test": lambda: drafter} if drafter else {}
    runtime.estimates = Estimates()
    return model


def alone(model):
    """The drafter without the other sources, and without the clock."""
    runtime = runtime_of(model)
    runtime.sources = {"drafter": runtime.sources["drafter"]}
    runtime.estimates = Estimates(ignores_cost=True)
    return model
