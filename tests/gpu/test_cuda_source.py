"""csrc/cuda without a GPU: compiled by CuPy's compiler, and run thread by thread on the CPU."""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from kvcache.kernels import gather
from kvcache.kernels.gpu import cuda
from kvcache.quantization import planes
from kvcache.sparse.basis import water_fill

SHIM = """
#define __global__
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
#include "%s"
extern "C" void launch(void (*kernel)(long, long, long, long, long, long, long, long),
                       unsigned x, unsigned y, unsigned threads, long* a) {
  gridDim = {x, y}, blockDim = {threads, 1};
  for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
}
"""
GUARD = 0xAB


@pytest.fixture(scope="module")
def run_on_cpu(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    path = tmp_path_factory.mktemp("cuda") / "gather.so"
    command = [compiler, "-xc++", "-O1", "-shared", "-fPIC", "-o", path, "-"]
    subprocess.run(command, input=SHIM % cuda.source_path(), text=True, check=True)
    library = ctypes.CDLL(str(path))

    def run(launch):
        arguments = (ctypes.c_long * 8)(*(x.data_ptr() for x in launch.tensors), *launch.numbers)
        library.launch(library[launch.name], *launch.grid, launch.threads, arguments)

    return run


def guarded(like):
    """A tensor like this one, and the bytes that follow it."""
    buffer = torch.full((like.nbytes + 8192,), GUARD, dtype=torch.uint8)
    return buffer[: like.nbytes].view(like.dtype).view(like.shape), buffer[like.nbytes :]


@pytest.mark.parametrize("bits", [2, 56, 204])
def test_plane_runs_land_end_to_end(run_on_cpu, bits):
    store = torch.randint(256, (3, 2, 48, planes.RECORD_BYTES), dtype=torch.uint8)
    depths = water_fill(torch.randn(2, 4, 48), torch.randn(2, 48).exp(), bits)
    expected, offsets = gather.gather_planes(store, depths, bits)
    runs, after = guarded(expected)
    run_on_cpu(cuda.plan_planes(store, depths, offsets, runs))
    is_used = torch.arange(runs.shape[2]) < planes.run_bytes(depths).sum(1, keepdim=True)
    assert torch.equal(runs, expected.where(is_used, GUARD))
    assert (after == GUARD).all()


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 16), (torch.float32, 80)])
def test_chosen_rows_land_in_order(run_on_cpu, dtype, dim):
    rows, chosen = torch.randn(90, 3, 2, dim).to(dtype), torch.randint(90, (3, 37)).int()
    expected = gather.gather_rows(rows, chosen)
    out, after = guarded(expected)
    run_on_cpu(cuda.plan_rows(rows, chosen, out))
    assert torch.equal(out, expected)
    assert (after == GUARD).all()


def compiled(source, capability):
    """The cubin, or None if NVRTC refuses the source."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else ()
    # The `dev` extra's. The one in torch's CUDA builds does not find its built-ins by itself.
    paths = [path for own in folders for path in Path(own).glob("cuda_nvrtc/lib/libnvrtc.so*")]
    if not paths:
        pytest.skip("NVRTC is not installed")
    nvrtc, program, size = ctypes.CDLL(str(paths[0])), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"gather.cu", 0, None, None) == 0
    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_%d" % capability)):
        return None
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
    return cubin.raw


@pytest.mark.parametrize("capability", [80, 90])
def test_the_source_compiles(capability):
    source = cuda.source_path().read_bytes()
    cubin = compiled(source, capability)
    assert cubin.startswith(b"\x7fELF")
    assert b".text.gather_planes" in cubin and b".text.gather_rows" in cubin
    assert compiled(source.replace(b"blockIdx", b"blockId"), capability) is None
