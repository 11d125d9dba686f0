"""Cross-compiles kernel launches for any GPU, and inspects the binaries."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from accel.errors import first_line
from quant.kernels.gpu.launch import Launch

# The most shared memory that a block may have, by compute capability.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class Binary:
    """`local_bytes` is a thread's memory for spilled registers."""

    cubin: bytes
    registers: int
    shared_bytes: int
    local_bytes: int

    def loops(self) -> list[Counter[str]]:
        """The instructions of each loop, by name."""
        found = _INSTRUCTION.findall(_dump(self.cubin, "-sass"))
        listing = [(int(address, 16), name, operands) for address, name, operands in found]
        loops = []
        for end, name, operands in listing:
            target = re.search(r"0x([0-9a-f]+)\s*$", operands) if name.startswith("BRA") else None
            if target and (start := int(target[1], 16)) < end:
                loops.append(Counter(name for at, name, _ in listing if start <= at <= end))
        return loops


def unfit_reason(launch: Launch, capability: int) -> str | None:
    """Why a launch cannot be shipped for this compute capability, or None if it can."""
    try:
        binary = compile_for(launch, capability)
    except (triton.TritonError, RuntimeError) as error:
        return f"it does not compile: {first_line(error)}"
    if binary.shared_bytes > SHARED_BYTES.get(capability, min(SHARED_BYTES.values())):
        return f"it needs {binary.shared_bytes} bytes of shared memory"
    return f"it spills {binary.local_bytes} bytes" if binary.local_bytes else None


def compile_for(launch: Launch, capability: int) -> Binary:
    """Specialised on the arguments just as the launch would be."""
    target, kernel = GPUTarget("cuda", capability, 32), launch.kernel
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    given = launch.all_options
    bound, specialised, options = bind(*launch.arguments, **given)
    options, *description = kernel._pack_args(backend, given, bound, specialised, options)
    compiled = triton.compile(ASTSource(kernel, *description), target, vars(options))
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(compiled.asm["cubin"], "-res-usage")))
    local = int(usage["STACK"]) + int(usage["LOCAL"])
    return Binary(compiled.asm["cubin"], int(usage["REG"]), compiled.metadata.shared, local)


def _dump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
