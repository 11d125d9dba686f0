"""The launches of the packed weights' kernels that `compile_shipped` compiles."""

import torch

from bench.gpu import shipped
from bench.kernels import packed_linears
from quant.grids import Grid
from quant.kernels.gpu.packed_matmul import plan
from quant.methods import archead


def packed_launches():
    grids = [*map(Grid, (2, 4, 6, 8)), packed_linears.HEAD_GRID, archead.LEFT_GRID]
    cases = [(grid, rows, torch.bfloat16) for grid in grids for rows in (4, 512)]
    for grid, rows, dtype in [*cases, (Grid(6), 1, torch.float16), (Grid(8), 4, torch.float32)]:
        inputs = 4096 if grid.group == 64 else grid.group
        with shipped.META:
            weight = packed_linears.random_packed(grid, 1024, inputs, dtype)
            launch, _ = plan(torch.empty(rows, inputs, dtype=dtype), weight)
        yield f"{grid}, {rows} rows of {dtype}", launch
