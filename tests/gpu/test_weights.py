"""Packed weights and experts on the pretended GPU, and under torch.compile."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import accel
from accel.hf.modules import mix_in
from accel.hf.runtime import runtime_of
from accel.io.checkpoint import Checkpoint
from accel.probe.experts import ExpertLayout
from accel.runtime.experts import GroupedExperts
from bench.kernels.formats import GRIDS
from bench.kernels.packed_linears import random_head, random_packed
from quant import native
from quant.grids import Grid
from quant.kernels import linear, linears
from quant.kernels.grouped_linear import dense_stack, grouped_linear, route
from quant.weights import Weight
from tests import tiny, zoo
from tests.backends import needs_triton
from tests.card import Card
from tests.gpu.test_compiling import ROOT, compiled
from tests.tiny import error

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*ruins this")]

MIXTURES = (
    *("qwen3_5_moe_text", "gpt_oss", "deepseek_v3", "glm4_moe", "llama4_text", "nemotron_h"),
    *("granitemoehybrid", "mimo_v2_flash"),
)
# Only calibration rotates.
TOKENS = {"rrq": 0, "int3": 256}
GROUPED = ["sort_pairs", "multiply_experts", "multiply_experts"]


@pytest.fixture(scope="module")
def mixture(shared_folder):
    def find(kind, is_packed=False, weights="rrq"):
        dense = shared_folder(f"mixture-{kind}", lambda to: tiny.save(zoo.model(kind), to))
        if not is_packed:
            return dense
        return shared_folder(
            f"{weights}-mixture-{kind}",
            lambda to: accel.compress(
                dense, to, weights=weights, calibration_tokens=TOKENS[weights], device="cpu"
            ),
        )

    return find


def first_experts(model):
    return model.get_submodule(next(iter(runtime_of(model).anatomy.experts)))


def experts_inputs(kind, tokens):
    """For 4 experts of width 64."""
    x, (shares, chosen) = torch.randn(tokens, 64), torch.rand(tokens, 4).topk(2)
    if kind != "llama4_text":
        return [x, chosen, shares]
    return [(torch.zeros(tokens, 4).scatter(1, chosen, shares).T[..., None] * x).flatten(0, 1)]


def on_card(inputs, dtype):
    return [x.to("cuda", dtype if x.is_floating_point() else None) for x in inputs]


@pytest.mark.parametrize("rows", [1, 8, 64, 256])
@pytest.mark.parametrize("grid", [Grid(4), GRIDS["int4"]], ids=["rrq", "int4"])
def test_a_decode_sized_product_is_one_launch_and_nothing_else(rows, grid):
    with Card(has_values=False) as card, torch.device("cuda"):
        weight = random_packed(grid, 128, 4096, torch.bfloat16)
        weight.bias, x = torch.ones(128).bfloat16(), torch.ones(1, rows, 4096).bfloat16()
        with card.strictly(), card.counting() as counts:
            out = linear(x, weight)
    assert (counts.launches, counts.operators) == (["multiply_packed"], [])
    assert (out.shape, out.dtype) == ((1, rows, 128), torch.bfloat16)


def test_siblings_share_one_rotation_and_replay_from_a_graph(tmp_path):
    llama = tiny.save(tiny.model(hidden_size=64), tmp_path / "source")
    options = {"weights": "int3", "calibration_tokens": TOKENS["int3"], "device": "cpu"}
    bundle = accel.compress(llama, tmp_path / "int3", **options)

    def siblings(**place):
        attention = Checkpoint.find(bundle).load_plain().to(**place).model.layers[0].self_attn
        return [getattr(attention, f"{name}_proj").matrix for name in "qkv"]

    on_cpu = siblings(device="cpu")
    x = torch.randn(2, on_cpu[0].inputs)
    with Card() as card:
        weights, given = (
            siblings(device="cuda", dtype=torch.float16),
            on_card([0 * x], torch.half)[0],
        )
        with card.counting() as counts, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = linears(given, weights)
        given.copy_(x)
        graph.replay()
        actual = torch.cat(outs, 1).cpu().float()
    assert (counts.launches, counts.operators) == (["rotate_rows", *["multiply_packed"] * 3], [])
    assert error(actual, torch.cat([F.linear(x, own.dense().float()) for own in on_cpu], 1)) < 5e-3


def test_a_prompt_goes_through_cublas_with_bounded_scratch(monkeypatch):
    from quant.kernels.gpu import packed_matmul

    plan_rows, scratch = packed_matmul.plan_rows, []
    monkeypatch.setattr(
        packed_matmul, "plan_rows", lambda *given: scratch.append(given[2]) or plan_rows(*given)
    )
    with Card(has_values=False) as card, torch.device("cuda"):
        weight = random_packed(Grid(4), 64, 4096, torch.bfloat16)
        weight.outputs, x = 151936, torch.ones(300, 4096).bfloat16()
        with card.strictly(), card.counting() as counts:
            linear(x, weight)
    assert (counts.launches, counts.operators) == (["dequantize_rows"] * 10, ["mm"] * 10)
    assert sum(map(len, scratch)) == 151936
    assert len({id(x.untyped_storage()) for x in scratch}) == 1
    assert scratch[0].untyped_storage().nbytes() == 128 << 20


@pytest.mark.parametrize("has_table", [False, True])
def test_a_head_and_its_lookup_replay_from_a_graph(card, has_table):
    with torch.device("cuda"):
        table = Weight(torch.randn(130, 72).half()) if has_table else None
        head, ids = random_head(130, 72, torch.float16, table), torch.tensor([[3, 129]])
    with card.counting() as counts, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = linear(head.rows(ids), head)
    assert len(counts.launches) + len(counts.operators) <= 11
    ids.copy_(torch.tensor([[77, 0]]))
    graph.replay()
    assert torch.equal(logits, linear(head.rows(ids), head))


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_on_a_gpu_equal_those_on_a_cpu(mixture, kind, is_packed):
    folder = mixture(kind, is_packed)
    on_cpu = accel.load(folder, device="cpu")
    with Card() as card:
        model = accel.load(folder, dtype="float16")
        for tokens in (1, 9):
            given = on_card(inputs := experts_inputs(kind, tokens), torch.float16)
            with card.strictly(), card.counting() as counts:
                actual = first_experts(model)(*given)
            assert counts.launches == GROUPED
            assert error(actual.cpu().float(), first_experts(on_cpu)(*inputs)) < 3e-3
        for name, value in first_experts(on_cpu).state_dict().items():
            assert (
                error(first_experts(model).state_dict()[name].cpu().float(), value.float()) < 5e-3
            )


def test_rotated_experts_on_a_gpu_equal_those_on_a_cpu(mixture):
    folder, inputs = mixture("glm4_moe", True, "int3"), experts_inputs("glm4_moe", 9)
    expected = first_experts(accel.load(folder, device="cpu", activation_bits=16))(*inputs)
    with Card() as card:
        experts, given = (
            first_experts(accel.load(folder, dtype="float16")),
            on_card(inputs, torch.half),
        )
        with card.strictly(), card.counting() as counts:
            actual = experts(*given)
        # The second product's inputs are no whole blocks, so it has no rotation.
        assert counts.launches == ["sort_pairs", "rotate_rows", *["multiply_experts"] * 2]
        assert error(actual.cpu().float(), expected) < 3e-3


@pytest.mark.parametrize(
    ("dtype", "capability"), [("bfloat16", (8, 0)), ("float16", (9, 0)), ("bfloat16", (9, 0))]
)
@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_decodes_without_a_sync_or_a_copy_of_its_weights(
    mixture, kind, dtype, capability
):
    folder = mixture(kind)
    with Card(has_values=False, capability=capability) as card:
        model = accel.load(folder, dtype=dtype)
        name = next(iter(runtime_of(model).anatomy.experts))
        block = model.get_submodule(name.rpartition(".")[0])
        x = torch.ones(2, 1, 64, dtype=getattr(torch, dtype), device="cuda")
        with card.strictly(), card.counting() as counts:
            block(x)
    assert counts.launches == GROUPED
    assert not {"index", "bmm", "_grouped_mm"} & set(counts.operators)


@pytest.mark.parametrize(
    ("dtype", "capability", "is_torchs"),
    [(torch.bfloat16, (9, 0), True), (torch.bfloat16, (8, 0), False), (torch.half, (9, 0), False)],
    ids=str,
)
def test_a_prompt_takes_torchs_grouped_product_where_that_has_a_kernel(
    dtype, capability, is_torchs
):
    stack, bias, x = (torch.randn(shape).to(dtype) for shape in ((3, 24, 40), (3, 24), (70, 40)))
    chosen = torch.randint(-1, 3, (70, 2))
    expected = torch.einsum("tkoi,ti->tko", stack[chosen].float(), x.float()) + bias[chosen]
    with Card(capability=capability) as card:
        stack, bias, x, ids = on_card([stack, bias, x, chosen], dtype)
        with card.strictly(), card.counting() as counts:
            actual = grouped_linear(x, dense_stack(stack), route(ids, 3), bias)
        actual = actual.cpu().float().view(70, 2, 24)
    assert ("_grouped_mm" in counts.operators) == is_torchs
    assert ("multiply_experts" in counts.launches) != is_torchs
    assert error(actual[chosen >= 0], expected[chosen >= 0]) < torch.finfo(dtype).eps


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_a_wrong_grouped_kernel_is_named_and_the_reference_takes_over(mixture, is_packed):
    folder, inputs = mixture("glm4_moe", is_packed), experts_inputs("glm4_moe", 3)
    expected = first_experts(accel.load(folder, device="cpu"))(*inputs)
    with Card(checks_kernels=True) as card:
        launch = card.launch
        card.launch = lambda kernel, *x: kernel.__name__ == "multiply_experts" or launch(kernel, *x)
        with pytest.warns(accel.AccelWarning, match="references: the experts kernel"):
            model = accel.load(folder, dtype="float16")
        actual = first_experts(model)(*on_card(inputs, torch.float16)).cpu()
    assert error(actual.float(), expected) < 3e-3


def traced(function, cases):
    """Each case's result under torch.compile, which must need one graph and no break for all."""
    graphs = []
    torch.compiler.reset()
    run = torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    results = [run(*case) for case in cases]
    assert len(graphs) == 1
    torch.compiler.reset()
    # This also checks the operators' fake results, and that they alias nothing.
    lowered = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(lowered(*cases[0]), results[0])
    return results, {str(node.target) for node in graphs[0].graph.nodes}


@pytest.mark.parametrize("kind", ["layer", "rotated", "head", "shortlist"])
def test_packed_matrices_of_one_shape_share_a_compiled_graph(kind):
    def make(index):
        if kind == "layer":
            weight = random_packed(Grid(6), 70, 64, torch.float32)
        elif kind == "rotated":
            grid = GRIDS["int3"]._replace(unit=2.0 ** (index - 16))
            weight = random_packed(grid, 70, 64, torch.float32)
            weight.rotation = torch.randn(64)
        else:
            table = Weight(torch.randn(70, 64)) if kind == "shortlist" else None
            weight = random_head(70, 64, torch.float32, table)
        weight.bias = torch.randn(70)
        return weight, torch.randint(70, (2, 3))

    def step(weight, ids):
        return linear(F.silu(weight.rows(ids)), weight)

    # As on a GPU, no weight is then tiled for the native library.
    with native.use_backend(native.REFERENCE):
        results, targets = traced(step, cases := [make(index) for index in range(3)])
        assert all(map(torch.equal, results, (step(*case) for case in cases)))
    assert "accel.packed_linear.default" in targets
    assert ("accel.rotated_input.default" in targets) == (kind == "rotated")


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "nemotron_h"])
def test_layers_of_experts_share_a_compiled_graph(kind):
    stock = [zoo.model(kind, seed).float().requires_grad_(False) for seed in range(2)]
    modules = [next(x for x in model.modules() if ExpertLayout.of(x)) for model in stock]
    cases = [(module, *experts_inputs(kind, 3)) for module in modules]
    expected = [module(*inputs) for module, *inputs in cases]
    for module in modules:
        module.layout = ExpertLayout.of(module)
        mix_in(module, GroupedExperts)
    results, targets = traced(lambda module, *inputs: module(*inputs), cases)
    assert max(map(error, results, expected)) < 1e-5
    assert "accel.grouped_linear.default" in targets


def test_packed_blocks_share_a_compiled_graph(mixture):
    """On the meta device they take a GPU's path, and the operators give their fake results."""
    model = Checkpoint.find(mixture("glm4_moe", is_packed=True)).load_plain()
    blocks = [layer.mlp.to("meta").requires_grad_(False) for layer in model.model.layers[1:]]
    graphs, x = [], torch.empty(1, 3, 64, dtype=model.dtype, device="meta")
    run = torch.compile(lambda f: f(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert [run(block).shape for block in blocks] == [x.shape] * 3
    assert len(graphs) == 1
    targets = {str(node.target) for node in graphs[0].graph.nodes}
    assert {
        f"accel.{name}.default" for name in ("route", "grouped_linear", "packed_linear")
    } < targets


def test_the_operators_load_neither_triton_nor_dynamo():
    program = """
import sys, torch, quant.head, quant.kernels.grouped_linear as grouped
grouped.route(torch.tensor([[1, 0]]), 2)
assert not {"triton", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@needs_triton
@pytest.mark.exhaustive
def test_a_steps_loops_prefetch_every_load_and_keep_up_with_memory():
    """An H100 issues 8.8 instructions for each byte that it reads."""
    loops = compiled("-m", "tests.gpu.compile_packed")
    assert {loop["waiting_loads"] for loop in loops.values()} == {0}
    for name, bits in (
        ("rrq4", 4),
        ("head", 4),
        ("4 experts, 1 tokens", 4),
        ("rrq6", 6),
        ("rrq8", 8),
        *((name, grid.bits + 8 / grid.group) for name, grid in GRIDS.items()),
        ("int4 experts, 1 tokens", 4.25),
    ):
        assert 1 < loops[name]["instructions"] < 8.8 * bits / 8, name
