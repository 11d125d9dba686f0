"""RRQ and ARCHead on bare matrices."""

import pytest
import torch

from bench.core.rounding import _rounded
from bench.kernels.packed_linears import random_head
from quant.grids import Grid
from quant.methods import archead, rrq
from tests import tiny


def test_each_plane_quarters_the_error_and_keeps_up_with_plain_rounding():
    """Plain rounding has a group's two extremes exact, which is worth up to 4%."""
    dense = torch.randn(50, 256) * torch.logspace(-4, 2, 50)[:, None]
    dense[7], dense[8] = 0, 3
    planes, scales = rrq.encode(dense)
    for count in range(1, 5):
        grid = Grid(2 * count)
        errors = grid.decode(rrq.joined(planes[:count]), scales) - dense
        bounds = scales[..., 1].float().repeat_interleave(64, 1) / 4**count / 2
        assert (errors.abs() <= 1.001 * bounds).all()
        plain = grid.decode(*_rounded(dense, 2 * count, slice(None))) - dense
        assert (errors.norm(dim=1) / plain.norm(dim=1))[9:].mean() < 1.06


def test_values_beyond_float16_are_refused():
    with pytest.raises(ValueError, match="too large"):
        rrq.encode(torch.tensor([[1e6, 0.0]]))


def restored(packed, inputs):
    matrix = packed.residual(inputs)(slice(None))
    if packed.left_scales is not None:
        return matrix + archead.LEFT_GRID.decode(packed.left, packed.left_scales) @ packed.right
    return matrix if packed.left is None else matrix + packed.left.float() @ packed.right


@pytest.fixture(scope="module")
def case():
    """As in a real head: rows share a few directions, and so do the inputs."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = torch.randn(700, 200) + torch.randn(700, 4) @ torch.randn(4, 200)
        mixing = torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
        seen, unseen = (torch.randn(2000, 200) @ mixing for _ in range(2))
    return head, seen.T @ seen, unseen


def test_feedback_beats_the_published_recipe_which_beats_plain_int4(case):
    head, moment, x = case
    source = archead.Source(head.__getitem__, *head.shape)
    recipes = (
        archead.with_feedback(source, moment),
        archead.as_published(source, moment),
        archead.plain_int4(source),
    )
    ours, published, plain = (tiny.error(x @ restored(own, 200).T, x @ head.T) for own in recipes)
    assert ours < 0.7 * published < 0.7 * 0.7 * plain < 0.07


def test_a_head_of_576_inputs_takes_under_28_percent_in_memory():
    assert random_head(49152, 576, torch.float32).nbytes < 0.28 * 2 * 49152 * 576


def test_slabs_bound_what_is_read_and_change_nothing(case, monkeypatch):
    head, moment, x = case
    whole, sizes = archead.with_feedback(archead.Source(head.__getitem__, *head.shape), moment), []
    monkeypatch.setattr("quant.kernels.operand.SLAB_VALUES", 128 * 200)
    watched = archead.Source(lambda own: sizes.append(len(head[own])) or head[own], *head.shape)
    errors = [
        tiny.error(x @ restored(own, 200).T, x @ head.T)
        for own in (whole, archead.with_feedback(watched, moment))
    ]
    assert max(sizes) == 128
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


@pytest.mark.parametrize("recipe", [archead.with_feedback, archead.as_published])
def test_an_outlier_coarsens_only_its_own_row_and_zeros_stay_zero(case, recipe):
    head, moment, _ = case
    zeros = archead.Source(torch.zeros(70, 200).__getitem__, 70, 200)
    assert restored(recipe(zeros, torch.zeros(200, 200)), 200).abs().max() < 1e-4
    spiked = head.clone()
    spiked[0, 0] = 100
    matrix = restored(recipe(archead.Source(spiked.__getitem__, *head.shape), moment), 200)
    assert tiny.error(matrix[1:], head[1:]) < 0.2
