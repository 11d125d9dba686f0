"""Products with packed weights, against the values that their codes stand for."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bench.kernels.packed_linears import HEAD_GRID, random_head, random_packed
from quant import native
from quant.grids import E2M1, FLOAT4, SIGNED, Grid
from quant.kernels import RMSNorm, gated_linear, linear, linears
from quant.kernels.rotation import mixed
from quant.methods import archead
from quant.packed import PackedWeight
from quant.weights import Weight
from tests import backends

GRIDS = [*map(Grid, (2, 4, 6, 8)), HEAD_GRID, archead.LEFT_GRID]
every_grid = pytest.mark.parametrize("grid", GRIDS, ids=["2", "4", "6", "8", "head", "left"])
SCALED = {f"int{b}": Grid(b, 32, 2.0**-16, 2 ** (b - 1), SIGNED) for b in (3, 4, 6, 8)}
SCALED["nvfp4"] = Grid(4, 16, 2.0**-12, 0, FLOAT4)


def packed_and_dense(grid, outputs, inputs, codes=None):
    """The dense matrix comes from the format's formulas, not from the package."""
    groups = -(-inputs // grid.group)
    if codes is None:
        codes = torch.randint(1 << grid.bits, (outputs, groups, grid.group), dtype=torch.uint8)
    if grid.kind == SIGNED:
        scales = torch.randint(256, (outputs, groups, 1), dtype=torch.uint8)
        power, fraction = scales // 16 % 8, scales % 16.0
        size = torch.where(power > 0, 2.0**power / 2 * (16 + fraction), fraction)
        dense = grid.unit * size.where(scales < 128, -size) * (codes.float() - grid.centre)
    elif grid.kind == FLOAT4:
        scales = torch.randint(127, (outputs, groups, 1), dtype=torch.uint8)
        levels = torch.tensor([*E2M1, *(-level for level in E2M1)])
        dense = grid.unit * scales.view(torch.float8_e4m3fn).float() * levels[codes.long()]
    elif grid.unit:
        scales = torch.randint(256, (outputs, groups, 1), dtype=torch.uint8)
        dense = grid.unit * 2.0 ** (scales // 16) * (1 + scales % 16 / 16) * (codes - grid.centre)
    else:
        scales = ((torch.rand(outputs, groups, 2) + 1) * torch.tensor([-0.05, 0.1])).half()
        dense = scales[..., :1] + scales[..., 1:] * ((codes + 0.5) / 2**grid.bits)
    place = (torch.get_default_device(), torch.float32, torch.randn(outputs) / 10)
    weight = PackedWeight(
        grid, (outputs, inputs), lambda own: (codes[own].flatten(1), scales[own]), *place
    )
    return weight, dense.flatten(1)[:, :inputs]


def assert_near(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@every_grid
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 16), (100, 77), (70, 592)])
def test_the_product_and_the_rows_are_those_of_the_codes(
    page_backend, grid, outputs, inputs, monkeypatch
):
    monkeypatch.setattr("quant.kernels.operand.SLAB_VALUES", 1)
    weight, dense = packed_and_dense(grid, outputs, inputs)
    for rows in (0, 1, 17) if backends.is_triton(page_backend) else (*range(18), 25, 300):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs) / 10
        assert_near(linear(x, weight, residual), residual + F.linear(x, dense, weight.bias))
    ids = torch.tensor([[outputs - 1, 0], [16, 33]])
    assert_close(weight.rows(ids), dense[ids])
    assert_close(weight.dense(), dense)


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("is_rotated", [False, True])
def test_scaled_codes_may_be_rotated(backend, name, is_rotated):
    weight, dense = packed_and_dense(SCALED[name], 100, 160)
    if is_rotated:
        weight.rotation = torch.randn(160)
        dense = mixed(dense) * weight.rotation
    for rows in (1, 2, 7, 30):
        x = torch.randn(rows, 160)
        assert_near(linear(x, weight), F.linear(x, dense, weight.bias))
    assert_close(weight.rows(torch.arange(100)), dense)


def test_joined_projections_may_differ_in_bits_but_not_in_rotation(native_backend):
    weights = [packed_and_dense(SCALED[name], 70, 64)[0] for name in ("int3", "int6", "int4")]
    x, rotation = torch.randn(3, 64), torch.randn(64)
    for weight, own in zip(weights, (rotation, rotation.clone(), -rotation), strict=True):
        weight.rotation = own
    for out, weight in zip(linears(x, weights[:2]), weights, strict=False):
        assert out.equal(linear(x, weight))
    with pytest.raises(ValueError, match="differ in their rotations"):
        linears(x, weights)


@every_grid
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_triton_takes_16_bit_rows_in_every_tile(grid, dtype, monkeypatch):
    with backends.running_in(backends.TRITON):
        weight, dense = packed_and_dense(grid, 70, 17 * grid.group - 6)
        # With one program for a whole GPU, even this matrix gets the wide tiles.
        for rows, programs in ((1, 128), (12, 2), (3, 1), (40, 1), (70, 1)):
            monkeypatch.setattr("quant.kernels.gpu.tiles.PROGRAMS", programs)
            x = torch.randn(rows, weight.inputs, dtype=dtype)
            expected = F.linear(x.float(), dense, weight.bias)
            assert_near(linear(x, weight).float(), expected, torch.finfo(dtype).eps)


@every_grid
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_triton_dequantizes_for_a_prompt_a_part_at_a_time(grid, dtype, monkeypatch):
    with backends.running_in(backends.TRITON):
        monkeypatch.setattr("quant.kernels.gpu.packed_matmul.SCRATCH_BYTES", 1)
        weight, dense = packed_and_dense(grid, 150, 330)
        x = torch.randn(2, 130, 330, dtype=dtype)
        for bias in (weight.bias, None):
            weight.bias = bias
            expected = F.linear(x.float(), dense, weight.bias)
            assert_near(linear(x, weight).float(), expected, max(1e-4, torch.finfo(dtype).eps))


def test_triton_gives_nan_for_an_id_outside_the_table():
    with backends.running_in(backends.TRITON):
        weight, dense = packed_and_dense(Grid(4), 70, 64)
        rows = weight.rows(torch.tensor([69, 70, -1, 2**32 + 5]))
        assert_close(rows[0], dense[69])
        assert rows[1:].isnan().all()


def test_the_norm_and_the_gate_are_fused_in(page_backend):
    (gate, first), (up, second) = (packed_and_dense(Grid(6), 90, 70) for _ in range(2))
    x, norm = 5 * torch.randn(2, 3, 70), RMSNorm(torch.randn(70), 1e-5)
    outs = [
        F.linear(norm.reference(x), dense, own.bias) for own, dense in ((gate, first), (up, second))
    ]
    assert_near(torch.stack(linears(x, (gate, up), norm)), torch.stack(outs))
    assert_near(gated_linear(x, gate, up, "silu", norm), F.silu(outs[0]) * outs[1], 3e-4)


@pytest.mark.parametrize("size", [0, 1e-20, -1, 1e20])
def test_the_largest_codes_and_any_activations_stay_in_range(backend, size):
    weight, dense = packed_and_dense(
        Grid(8), 64, 128, torch.full((64, 2, 64), 255, dtype=torch.uint8)
    )
    weight.bias, x = None, torch.full((1, 128), float(size))
    assert_close(linear(x, weight), x @ dense.T, atol=1e-4 * abs(size), rtol=1e-4)


def test_a_row_does_not_depend_on_its_neighbours(native_backend):
    weight, x = random_packed(Grid(4), 200, 300, torch.float32), torch.randn(40, 300)
    x[7, 5], x[9, 299] = torch.nan, torch.inf
    alone = torch.cat([linear(row[None], weight) for row in x])
    assert alone.isfinite().any(1).tolist() == [row not in (7, 9) for row in range(40)]
    for rows in (2, 5, 8, 16, 40):
        assert_close(linear(x[:rows], weight), alone[:rows], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shortlist", [0, 5, 1000])
def test_a_head_adds_its_thin_part_and_recomputes_the_largest(page_backend, shortlist):
    table, x, ids = torch.randn(130, 72), torch.randn(2, 3, 72), torch.tensor([129, 3])
    head = random_head(130, 72, torch.float32, Weight(table) if shortlist else None)
    head.shortlist, head.bias = shortlist, torch.randn(130)
    with native.use_backend(native.REFERENCE):
        dense = PackedWeight.reference_rows(head, torch.arange(130))
        dense += head.low_rank.left.dense() @ head.low_rank.right
    rough = F.linear(x, dense, head.bias)
    largest = rough.topk(min(shortlist, 130)).indices
    expected = rough.scatter(2, largest, F.linear(x, table, head.bias).gather(2, largest))
    assert_near(linear(x, head), expected)
    assert_close(head.rows(ids), (table if shortlist else dense)[ids])


def test_misfits_are_refused(native_backend):
    packed, x = random_packed(Grid(4), 64, 64, torch.float32), torch.randn(1, 64)
    with pytest.raises(ValueError, match="differ in their groups"):
        linears(x, (packed, Weight(torch.randn(64, 64))))
    with pytest.raises(ValueError, match="does not fit the head"):
        linear(x, random_head(70, 64, torch.float32, Weight(torch.randn(64, 64))))
    with pytest.raises(ValueError, match="a call of its own"):
        linear(x, random_head(64, 64, torch.float32), x)
    short = random_packed(Grid(4), 128, 64, torch.float32)
    short.scales = short.scales[:1]
    with pytest.raises(ValueError, match="the scales has"):
        linear(x, short)
