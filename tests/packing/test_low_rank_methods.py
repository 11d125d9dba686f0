"""The mathematics of low-rank weights."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from quant.methods.low_rank import LOW_RANK_METHODS, allotment, rounding, sigmascale, whitened
from quant.moments import damped

both_shapes = pytest.mark.parametrize("shape", [(60, 40), (40, 60)], ids=["tall", "wide"])
RANK = 16


def problem(shape):
    """A matrix, and the metric of correlated inputs of many sizes."""
    inputs = shape[1]
    mixing = torch.eye(inputs) + torch.randn(inputs, inputs) / 10
    x = torch.randn(500, inputs) @ mixing * torch.randn(inputs).exp()
    return torch.randn(shape), damped(x.T @ x / len(x))


def loss(dense, metric, left, right):
    error = dense - left @ right
    return (error @ metric * error).sum()


def truncated(dense, rows, columns):
    """The paper's factors, by an SVD."""
    left, values, right = torch.linalg.svd(rows.exp()[:, None] * dense * columns.exp())
    return left[:, :RANK] * values[:RANK] / rows.exp()[:, None], right[:RANK] / columns.exp()


@both_shapes
def test_whitening_reaches_the_least_possible_loss(shape):
    dense, metric = problem(shape)
    values, vectors = torch.linalg.eigh(metric)
    spectrum = torch.linalg.svdvals(dense @ vectors * values.sqrt()).square()
    assert_close(whitened.spectrum(dense, metric).float(), spectrum, rtol=1e-3, atol=1e-3)
    found = float(loss(dense, metric, *whitened.factors(dense, metric, RANK)))
    assert found == pytest.approx(float(spectrum[RANK:].sum()), rel=1e-4)


@both_shapes
def test_sigmascales_step_is_the_papers_through_an_svd(shape):
    dense, metric = (x.double() for x in problem(shape))
    logs = [torch.randn(size).double().div(3).requires_grad_() for size in shape]
    left, right = truncated(dense, *logs)
    expected = loss(dense, metric, left, right)
    with torch.no_grad():
        truncation = sigmascale.Truncation(dense, metric, RANK)
        actual, basis, gradients = truncation.at(*logs)
        assert_close(torch.mm(*truncation.factors(basis, *logs)), left @ right)
    assert actual == pytest.approx(expected.item())
    assert_close(gradients, torch.autograd.grad(expected, logs))


@both_shapes
def test_sigmascale_learns_and_stays_between_plain_svd_and_whitening(shape):
    dense, metric = problem(shape)
    plain = loss(dense, metric, *truncated(dense, *map(torch.zeros, shape)))
    start = loss(dense, metric, *sigmascale.factors(dense, metric, RANK, steps=0))
    learned = loss(dense, metric, *sigmascale.factors(dense, metric, RANK))
    assert loss(dense, metric, *whitened.factors(dense, metric, RANK)) < learned < 0.99 * start
    assert learned < plain / 3


@both_shapes
@pytest.mark.parametrize("method", LOW_RANK_METHODS)
@pytest.mark.parametrize("rank", [0, 3])
def test_a_matrix_of_lower_rank_with_dead_inputs_is_kept(shape, method, rank):
    dense, moment = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1]), problem(shape)[1]
    moment[:5], moment[:, :5] = 0, 0
    metric = damped(moment)
    left, right = rounding.balanced(*LOW_RANK_METHODS[method](dense, metric, RANK), metric)
    assert_close(rounding.corrected(left, right, right, metric) @ right, dense, atol=1e-3, rtol=0)


def test_the_left_factor_makes_up_for_the_right_ones_rounding():
    dense, metric = problem((60, 40))
    left, right = rounding.balanced(*whitened.factors(dense, metric, RANK), metric)
    rounded, root = (right * 8).round() / 8, torch.linalg.cholesky(metric)
    best = torch.linalg.lstsq((rounded @ root).T, (left @ right @ root).T).solution.T
    before, after, least = (
        float(loss(left @ right, metric, own, rounded))
        for own in (left, rounding.corrected(left, right, rounded, metric), best)
    )
    assert after == pytest.approx(least, rel=1e-2)
    assert after < 0.8 * before


@pytest.mark.parametrize("share", [0.5, 0.7, 0.9])
def test_ranks_meet_the_budget_and_lose_about_the_least(share):
    shapes = {
        "a": (512, 512),
        "b": (1024, 512),
        "c": (512, 768),
        "d": (700, 512),
        "thin": (32, 512),
    }
    decays = {"a": 0.99, "b": 0.98, "c": 0.97, "d": 0.999}
    spectra = {name: decay ** torch.arange(512.0).double() for name, decay in decays.items()}
    budget = share * sum(m * n for m, n in shapes.values())

    def size(ranks):
        return sum(ranks[x] * (m + n) or m * n for x, (m, n) in shapes.items())

    def lost(ranks):
        return sum(float(x[ranks[name] :].sum()) for name, x in spectra.items() if ranks[name])

    ranks = allotment.allot(shapes, spectra, budget)
    every = itertools.product(*([x.rank for x in allotment.choices(*s)] for s in shapes.values()))
    tried = (dict(zip(shapes, own, strict=True)) for own in every)
    assert 0.9 * budget < size(ranks) <= budget
    assert lost(ranks) <= 1.25 * min(lost(own) for own in tried if size(own) <= budget)
    assert ranks["thin"] == 0
    assert all(rank % 64 == 0 for rank in ranks.values())
