"""Products with packed weights, against the values that their codes stand for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bench.kernels.packed_linears import HEAD_GRID, random_head, random_packed
from quant import native
from quant.grids import E2M1, FLOAT4, SIGNED, Grid
from quant.kernels import RMSNorm, gated_linear, linear, linears
from quant.kernels.activations import LARGEST, at_8_bits
from quant.kernels.rotation import mixed
from quant.methods import archead
from quant.packed import PackedWeight
from quant.weights import Weight
from tests import backends

SCALED = {f"int{b}": Grid(b, 32, 2.0**-16, 2 ** (b - 1), SIGNED) for b in (3, 4, 6, 8)}
SCALED["nvfp4"] = Grid(4, 16, 2.0**-12, 0, FLOAT4)
GRIDS = {str(b): Grid(b) for b in (2, 4, 6, 8)} | {"head": HEAD_GRID, "left": archead.LEFT_GRID}
GRIDS |= SCALED
every_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
# These two take the general paths: a step that does not fit the group, and another centre.
NATIVE_GRIDS = GRIDS | {"odd": Grid(4, 48), "uncentred": Grid(3, 64, 2.0**-16, 3, SIGNED)}
every_native_grid = pytest.mark.parametrize("grid", NATIVE_GRIDS.values(), ids=NATIVE_GRIDS)
both_widths = pytest.mark.parametrize("activation_bits", [8, 16])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def between_ties(rows, inputs, group):
    """Activations whose 8-bit codes do not hang on the last bit of a float."""
    shape = (rows, -(-inputs // group), group)
    levels = torch.randint(1 - LARGEST, LARGEST, shape) + 0.8 * (torch.rand(shape) - 0.5)
    peaks = torch.randint(inputs % group or group, (*shape[:2], 1))
    levels.scatter_(2, peaks, LARGEST * torch.randn(peaks.shape).sign())
    return (levels * (torch.rand(peaks.shape) + 0.1) / LARGEST).flatten(1)[:, :inputs]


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
def test_scaled_codes_may_be_rotated(page_backend, name):
    for rotation in (None, torch.randn(160)):
        weight, dense = packed_and_dense(SCALED[name], 100, 160)
        if rotation is not None:
            weight.rotation, dense = rotation, mixed(dense) * rotation
        for rows in (1, 2, 7, 30):
            x = torch.randn(rows, 160)
            assert_near(linear(x, weight), F.linear(x, dense, weight.bias))
        assert_close(weight.rows(torch.arange(100)), dense)


@every_native_grid
@pytest.mark.parametrize(("inputs", "is_rotated"), [(77, False), (1120, False), (608, True)])
def test_8_bit_activations_are_rounded_as_compress_measures_them(
    native_backend, grid, inputs, is_rotated
):
    weight, dense = packed_and_dense(grid, 100, inputs)
    weight.bias, weight.activation_bits = None, 8
    if is_rotated:
        weight.rotation = torch.rand(inputs) + 0.5
        dense = mixed(dense) * weight.rotation
    for rows in (1, 2, 7, 8, 61):
        x = between_ties(rows, inputs, grid.group)
        x = mixed(x) / weight.rotation if is_rotated else x
        expected = F.linear(at_8_bits(x, grid.group, weight.rotation), dense)
        assert_near(linear(x, weight), expected, 2e-5)
    assert (F.linear(x, dense) - expected).norm() > 1e-3 * expected.norm()


def test_joined_projections_may_differ_in_their_formats(native_backend):
    x, norm, rotation = torch.randn(30, 64), RMSNorm(torch.randn(64), 1e-5), torch.randn(64)
    weights = [Weight(torch.randn(70, 64))]
    for name, own, bits in (
        *((name, rotation.clone(), 8) for name in ("int4", "int4", "int3", "int8", "nvfp4")),
        ("int4", -rotation, 8),
        ("int4", None, 8),
        ("int4", rotation, 16),
    ):
        weights.append(weight := packed_and_dense(SCALED[name], 70, 64)[0])
        weight.rotation, weight.activation_bits = own, bits
    alone = {weight: linears(x, [weight], norm)[0] for weight in weights}
    for joined in itertools.combinations(weights, 3):
        for out, weight in zip(linears(x, joined, norm), joined, strict=True):
            assert out.equal(alone[weight])


@every_grid
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_triton_takes_16_bit_rows_in_every_tile(grid, dtype, monkeypatch):
    with backends.running_in(backends.TRITON):
        weight, dense = packed_and_dense(grid, 70, 522 if grid.kind else 17 * grid.group - 6)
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


@every_native_grid
@both_widths
def test_the_largest_codes_and_any_activations_stay_in_range(backend, grid, activation_bits):
    top = (1 << grid.bits) - 1
    codes = torch.tensor([0, top // 2, top], dtype=torch.uint8)[:, None, None]
    weight, dense = packed_and_dense(grid, 3, grid.group, codes.repeat(1, 1, grid.group))
    weight.bias, weight.activation_bits = None, activation_bits
    for size in (0, 1e-20, -1, 1e20):
        for rows in (1, 12):
            x = torch.full((rows, grid.group), float(size))
            assert_close(linear(x, weight), x @ dense.T, atol=1e-4 * abs(size), rtol=1e-4)


@every_native_grid
@both_widths
def test_a_row_depends_on_neither_its_block_nor_the_threads(
    native_backend, grid, activation_bits, threads
):
    gate, up = (packed_and_dense(grid, 130, 288)[0] for _ in range(2))
    gate.activation_bits = up.activation_bits = activation_bits
    gate.rotation = torch.randn(288)
    x, norm = torch.randn(1000, 288), RMSNorm(torch.randn(288), 1e-5)
    x[7, 5], x[9, 287] = torch.nan, torch.inf

    def products(rows):
        return torch.cat((gated_linear(rows, gate, up, "silu", norm), linear(rows, up)), 1)

    threads(1)
    alone = torch.cat([products(row[None]) for row in x[:50]])
    assert alone.isfinite().any(1).tolist() == [row not in (7, 9) for row in range(50)]
    for count in (1, 3):
        threads(count)
        for rows in (1, 2, 5, 8, 16, 33):
            assert_close(products(x[:rows]), alone[:rows], atol=0, rtol=0, equal_nan=True)
    assert_close(products(x.flip(0))[-50:].flip(0), alone, atol=0, rtol=0, equal_nan=True)


def test_thousands_of_rows_are_prepared_in_batches(native_backend):
    weight, x = packed_and_dense(SCALED["int4"], 64, 2048)[0], torch.randn(3001, 2048)
    weight.activation_bits = 8
    assert linear(x, weight).equal(torch.cat([linear(rows, weight) for rows in x.split(100)]))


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
    packed.activation_bits = 4
    with pytest.raises(ValueError, match="8 or 16 bits"):
        linear(x, packed)
    with pytest.raises(ValueError, match="does not fit the head"):
        linear(x, random_head(70, 64, torch.float32, Weight(torch.randn(64, 64))))
    with pytest.raises(ValueError, match="a call of its own"):
        linear(x, random_head(64, 64, torch.float32), x)
    short = random_packed(Grid(4), 128, 64, torch.float32)
    short.scales = short.scales[:1]
    with pytest.raises(ValueError, match="the scales has"):
        linear(x, short)
