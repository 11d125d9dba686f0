"""The launches of the weights' kernels that `compile_shipped` compiles.

As a program, it prints what the inner loops of a decode step cost on sm_90, as JSON.
"""

import json
import sys

import torch

from bench.gpu import compiling
from bench.kernels.formats import GRIDS as SCALED
from bench.kernels.packed_linears import HEAD_GRID, random_packed
from quant.grids import Grid
from quant.kernels.gpu import grouped_matmul, hadamard, packed_matmul
from quant.kernels.gpu.tiles import depth_of
from quant.kernels.grouped_linear import dense_stack
from quant.kernels.operand import Operand
from quant.methods import archead

GRIDS = [*map(Grid, (2, 4, 6, 8)), HEAD_GRID]
BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32


def empty(*shape, dtype=BFLOAT16):
    return torch.empty(shape, dtype=dtype, device="meta")


def operand(grid, outputs, inputs):
    with torch.device("meta"):
        return random_packed(grid, 64, inputs, BFLOAT16).operand._replace(outputs=outputs)


def product(grid, rows, outputs, inputs=4096, dtype=BFLOAT16):
    x, bias = empty(rows, inputs, dtype=dtype), empty(outputs, dtype=dtype)
    return packed_matmul.plan(x, operand(grid, outputs, inputs), bias, x.new_empty(rows, outputs))


def packed_launches():
    cases = [(grid, rows, 4096) for grid in GRIDS for rows in (1, 16, 32, 200)]
    cases += [(Grid(4), 1, outputs) for outputs in (1024, 12288)]
    cases += [(Grid(4, 32), rows, 4096) for rows in (1, 200)]
    cases += [(archead.LEFT_GRID, rows, 151936, 16) for rows in (1, 200)]
    cases += [(Grid(bits), rows, 4096, 4096, FLOAT16) for bits in (6, 8) for rows in (1, 32)]
    for case in [*cases, (Grid(8), 4, 4096, 4096, FLOAT32), (HEAD_GRID, 4, 50257, 768)]:
        yield f"product {case}", product(*case)
    for grid in [*GRIDS, archead.LEFT_GRID]:
        matrix = operand(grid, 4096, 4096 if grid.group == 64 else grid.group)
        for name, ids in (("dequantize", 0), ("look up", empty(9, dtype=torch.long))):
            yield f"{name} {grid}", packed_matmul.plan_rows(matrix, ids, empty(9, matrix.inputs))
    yield from scaled_launches()
    yield from expert_launches()


def scaled_launches():
    cases = [(name, rows, 4096) for name in SCALED for rows in (1, 32, 200)]
    cases += [(name, 16, 4096) for name in ("int4", "int8")] + [("int3", 1, 1024)]
    cases += [(name, 1, 4096, 4096, FLOAT16) for name in ("int8", "nvfp4")]
    for name, *shape in [*cases, ("int4", 4, 4096, 4096, FLOAT32)]:
        yield f"product {name} {shape}", product(SCALED[name], *shape)
    out, rotation = empty(9, 4096), empty(4096, dtype=FLOAT32)
    for name in ("int3", "nvfp4"):
        matrix = operand(SCALED[name], 4096, 4096)
        yield f"dequantize {name}", packed_matmul.plan_rows(matrix, 0, out)
    table = operand(SCALED["int8"], 4096, 4096)._replace(rotation=rotation)
    yield "look up rotated int8", packed_matmul.plan_rows(table, empty(9, dtype=torch.long), out)
    yield "rotate", hadamard.plan(out, rotation, 1.0, out)


def expert_launches():
    experts, outputs, inputs = 128, 1536, 2048
    ends = empty(experts, dtype=torch.int32)
    yield "routes", grouped_matmul.plan_routes(empty(8, dtype=torch.long), ends[:8], ends)
    stacks = {
        "dense": (dense_stack(empty(experts, outputs, inputs)), BFLOAT16),
        "transposed": (dense_stack(empty(experts, inputs, outputs, dtype=FLOAT16).mT), FLOAT16),
        "float32": (dense_stack(empty(experts, outputs, inputs, dtype=FLOAT32)), FLOAT32),
    }
    grids = {bits: Grid(bits) for bits in (4, 6, 8)} | {"int4": SCALED["int4"]}
    stacks |= {n: (operand(x, experts * outputs, inputs), BFLOAT16) for n, x in grids.items()}
    for name, (stack, dtype) in stacks.items():
        for tokens in (1, 128, 256, 4096):
            x, order = empty(tokens, inputs, dtype=dtype), ends.new_empty(8 * tokens)
            rest = (ends, x.new_empty(experts, outputs), x.new_empty(len(order), outputs))
            yield f"{name} experts, {tokens} tokens", grouped_matmul.plan(x, stack, order, *rest)


def inner_loop(launch, capability):
    """Its instructions for each weight, and how many of its loads are not prefetched."""
    loops = compiling.compile_for(launch, capability).loops()
    loop = max(loops, key=lambda own: sum(n for name, n in own.items() if "MMA" in name))
    tile = launch.options
    depth = depth_of(Operand(None, None, 0, 0, group=tile["GROUP"], kind=tile["KIND"]))
    threads, weights = 32 * tile["num_warps"], tile["SPLITS"] * tile["OUTPUTS"] * depth
    waiting = sum(count for name, count in loop.items() if name.startswith("LDG."))
    return {"instructions": loop.total() * threads / weights, "waiting_loads": waiting}


if __name__ == "__main__":
    steps = {f"rrq{bits}": product(Grid(bits), 1, 12288) for bits in (2, 4, 6, 8)}
    steps |= {name: product(grid, 1, 12288) for name, grid in SCALED.items()}
    steps["head"] = product(HEAD_GRID, 1, 151936)
    steps |= {n: x for n, x in expert_launches() if n.endswith(" 1 tokens") and "32" not in n}
    json.dump({name: inner_loop(launch, 90) for name, launch in steps.items()}, sys.stdout)
