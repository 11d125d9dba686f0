"""The calibrated formats on bare matrices."""

import pytest
import torch

from quant import moments
from quant.grids import Grid
from quant.methods import WEIGHT_FORMATS, rrq
from quant.moments import Moment
from tests import tiny
from tests.packing import stored

NONE = torch.empty(0)
SCALED = ["int3", "int4", "int6", "int8", "nvfp4"]


def moment_of(x):
    moment = Moment(x.shape[1], x.device)
    moment.add(x * moments.token_weights(x))
    return moment.mean()


def rounded(name, dense, moment, bits=8, **options):
    """The values that the stored tensors stand for."""
    kind = WEIGHT_FORMATS[name]
    tensors, grid = kind(**options).pack(dense, moment)
    if name == "rrq":
        planes = [tensors[plane] for plane in stored.PLANES[: bits // 2]]
        matrix = Grid(bits).decode(rrq.joined(planes), tensors["weight_scales"])
    else:
        entry = {"method": name, "bits": kind.bits, "group": kind.group, "unit": grid.unit}
        matrix = stored.scaled(entry | {"rotated": "weight_rotation" in tensors}, tensors)
    return matrix[:, : dense.shape[1]]


def inputs(width, *counts):
    """Correlated, as a model's are."""
    mixing = torch.randn(width, width) * torch.logspace(0, -2, width)[:, None]
    return [torch.randn(count, width) @ mixing for count in counts]


def loss(matrix, dense, x):
    return tiny.error(x @ matrix.T, x @ dense.T)


@pytest.mark.parametrize("width", [200, 320])
@pytest.mark.parametrize("name", SCALED)
def test_calibration_beats_plain_rounding_on_unseen_inputs(name, width):
    dense, (seen, unseen) = torch.randn(60, width), inputs(width, 2000, 500)
    plain, calibrated = (
        loss(rounded(name, dense, m), dense, unseen) for m in (NONE, moment_of(seen))
    )
    assert calibrated < 0.75 * plain < 0.75 * 1.8 / 2 ** WEIGHT_FORMATS[name].bits


def test_calibrated_rrq_gains_at_4_bits_and_its_finer_widths_still_refine():
    dense, (seen, unseen) = torch.randn(60, 320), inputs(320, 2000, 500)
    plain, nested = (
        [loss(rounded("rrq", dense, m, bits), dense, unseen) for bits in (4, 6, 8)]
        for m in (NONE, moment_of(seen))
    )
    alone = loss(rounded("rrq", dense, moment_of(seen), 4, max_bits=4), dense, unseen)
    assert alone < nested[0] < 0.7 * plain[0]
    # The widest pays for the weights that the feedback has moved out of their cells.
    assert nested[1] < plain[1] and nested[2] < 1.4 * plain[2]


def test_a_rotation_helps_where_channels_have_outliers():
    dense, (seen, unseen) = torch.randn(60, 256), inputs(256, 2000, 500)
    dense[:, ::40] *= 12
    errors = [
        loss(rounded("int3", dense, moment_of(seen), rotates=rotates), dense, unseen)
        for rotates in (False, True)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("trouble", ["dead", "few tokens", "one token", "silence", "massive"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("int4", {}), ("int4", {"rotates": True}), ("nvfp4", {}), ("rrq", {"max_bits": 4})],
    ids=str,
)
def test_a_poor_moment_does_little_harm_on_other_inputs(name, options, trouble):
    dense, seen, unseen = torch.randn(60, 256), torch.randn(2000, 256), torch.randn(500, 256)
    seen = {
        "dead": seen * (torch.arange(256) % 3 > 0) * (torch.arange(256) >= 64),
        "few tokens": seen[:20],
        "one token": seen[:1].expand(2000, -1),
        "silence": 0 * seen,
        "massive": seen * (1 + 3000 * (torch.arange(256) == 7) * (torch.arange(2000) < 4)[:, None]),
    }[trouble]
    plain, calibrated = (
        loss(rounded(name, dense, m, 4, **options), dense, unseen) for m in (NONE, moment_of(seen))
    )
    assert calibrated < 1.5 * plain


@pytest.mark.parametrize("name", [*SCALED, "rrq"])
def test_zeros_stay_zero_and_small_rows_keep_their_precision(name):
    moment = moment_of(torch.randn(500, 96))
    assert rounded(name, torch.zeros(5, 96), moment).abs().max() < 1e-6
    dense = torch.randn(40, 96) * torch.logspace(0, -2, 40)[:, None]
    dense[3] = 0
    errors = (rounded(name, dense, moment) - dense).norm(dim=1)
    assert errors[3] < 1e-6
    relative = errors / dense.norm(dim=1)
    assert relative[30:].mean() < 1.5 * relative[4:14].mean()


def test_each_expert_is_rounded_for_its_own_inputs():
    dense, both = torch.randn(2, 30, 128), [inputs(128, 1000, 300) for _ in range(2)]
    each = torch.stack([moment_of(seen) for seen, _ in both])
    own, swapped = (
        rounded("int4", dense.flatten(0, 1), m).view_as(dense) for m in (each, each.flip(0))
    )
    for index, (_, x) in enumerate(both):
        assert loss(own[index], dense[index], x) < 0.6 * loss(swapped[index], dense[index], x)


def test_a_moment_in_tiles_is_the_plain_one(monkeypatch):
    monkeypatch.setattr(moments, "TILE", 24)
    x = torch.randn(50, 60)
    torch.testing.assert_close(moment_of(x), x.T @ x / 50)


def test_a_correction_finds_what_the_inputs_explain():
    x, missing = torch.randn(50000, 16), torch.randn(5, 16)
    cross = x.T @ (x @ missing.T + torch.randn(50000, 5)) / 50000
    found = moments.correction(moment_of(x), cross, 50000)
    # The damping shrinks it by a fifth.
    assert tiny.error(found, 0.8 * missing) < 0.03
