"""Products of tokens with their chosen experts, against one product for each."""

import pytest
import torch

from quant import native
from quant.grids import Grid
from quant.kernels.grouped_linear import dense_stack, grouped_linear, route
from quant.kernels.rotation import mixed
from tests import backends
from tests.kernels.test_packed import SCALED, assert_near, packed_and_dense

EXPERTS = 5


@pytest.fixture(params=[native.REFERENCE, backends.TRITON])
def grouped_backend(request):
    with backends.running_in(request.param):
        yield


def stack_and_dense(kind, outputs, inputs, dtype):
    if kind not in ("dense", "transposed"):
        weight, dense = packed_and_dense(SCALED.get(kind) or Grid(kind), EXPERTS * outputs, inputs)
        if kind == "int3":
            weight.rotation = torch.randn(inputs)
            dense = mixed(dense) * weight.rotation
        return weight.operand, dense.unflatten(0, (EXPERTS, -1))
    dense = torch.randn(EXPERTS, outputs, inputs).to(dtype) / 10
    return dense_stack(dense.mT.contiguous().mT if kind == "transposed" else dense), dense.float()


@pytest.mark.parametrize("pairs", [0, 1, 7, 1100])
def test_pairs_are_sorted_stably_and_unknown_experts_come_last(grouped_backend, pairs):
    chosen = torch.randint(-2, EXPERTS + 2, (pairs, 1))
    chosen[chosen == 2] = 0
    ids, routes = chosen.flatten().tolist(), route(chosen, EXPERTS)
    keys = [x if x in range(EXPERTS) else EXPERTS for x in ids]
    assert routes.order.tolist() == sorted(range(pairs), key=keys.__getitem__)
    assert routes.ends.tolist() == [sum(key <= last for key in keys) for last in range(EXPERTS)]


@pytest.mark.parametrize("kind", ["dense", "transposed", 4, 6, "int3", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_pair_gets_its_experts_product(grouped_backend, kind, dtype):
    """The int3 stack is rotated. An expert's rows start anywhere in a tile."""
    outputs, inputs = (23, 544) if kind in SCALED else (24, 264)
    stack, dense = stack_and_dense(kind, outputs, inputs, dtype)
    bias = torch.randn(EXPERTS, outputs).to(dtype)
    for tokens, is_per_pair, own_bias in ((1, False, bias), (14, True, None), (90, False, bias)):
        # One expert gets more pairs than a block has rows, and one gets none.
        chosen = torch.tensor([4, 4, 4, 4, 0, 1, 3, -1])[torch.randint(8, (tokens, 2))]
        chosen[0, 0] = 4
        x = torch.randn(tokens * (1 + is_per_pair), inputs).to(dtype)
        actual = grouped_linear(x, stack, route(chosen, EXPERTS), own_bias).float()
        ids, rows = chosen.flatten(), x if is_per_pair else x.repeat_interleave(2, 0)
        expected = (dense[ids] @ rows.float()[..., None])[..., 0]
        expected += 0 if own_bias is None else bias[ids]
        roundings = 2 if kind == "int3" else 1
        tolerance = max(1e-4, roundings * torch.finfo(dtype).eps)
        assert_near(actual[ids >= 0], expected[ids >= 0], tolerance)


def test_experts_that_nobody_chose_do_not_reach_the_result(grouped_backend):
    dense, chosen = torch.full((EXPERTS, 24, 40), torch.nan), torch.tensor([[3], [1]])
    dense[1], dense[3] = 1, 3
    out = grouped_linear(torch.ones(2, 40), dense_stack(dense), route(chosen, EXPERTS))
    assert torch.equal(out, 40.0 * chosen.expand(2, 24))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 41), "41 channels"),
        (torch.ones(1, 40).half(), "is torch.float16"),
        (torch.ones(1, 40, device="meta"), "is on meta"),
    ],
)
def test_misfits_are_refused(x, message):
    stack, routes = dense_stack(torch.ones(EXPERTS, 24, 40)), route(torch.tensor([[0]]), EXPERTS)
    with pytest.raises(ValueError, match=message):
        grouped_linear(x, stack, routes)
