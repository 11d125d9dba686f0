"""Builds the native library: plain C++ behind a C interface, tied to neither Python nor torch."""

import os
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path("csrc/cpu")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
# Keeps GCC from moving an unrolled loop's loads together, which spills the sums.
FLAGS += ["-fno-tree-ter"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# Only these files get instruction-set flags; the library picks among them at run time.
X86_BACKENDS = {
    "avx2.cpp": AVX2,
    # GCC 12 warns about its own AVX-512 headers.
    "avx512.cpp": [*AVX2, *AVX512, "-Wno-uninitialized", "-Wno-maybe-uninitialized"],
}
IS_X86 = platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform()


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        # Some Pythons are built with -O2 and pass that on. Only the user's own level beats ours.
        level = [flag for flag in os.environ.get("CXXFLAGS", "").split() if flag.startswith("-O")]

        def compile_one(source: str) -> str:
            flags = FLAGS + level + X86_BACKENDS.get(Path(source).name, [])
            macros = [("ACCEL_X86_BACKENDS", "1")] if IS_X86 else []
            return self.compiler.compile([source], self.build_temp, macros, extra_postargs=flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        target = self.get_ext_fullpath(ext.name)
        self.compiler.link_shared_object(objects, target, target_lang="c++")


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        # CuPy compiles this at run time. An editable install reads it where it is.
        if not self.editable_mode:
            self.copy_file(
                "csrc/cuda/gather.cu", os.path.join(self.build_lib, "kvcache/kernels/gpu")
            )


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


sources = sorted(SOURCES.glob("*.cpp")) + sorted(SOURCES.glob("backends/*.cpp"), reverse=True)
library = Extension(
    "quant.libaccel",
    [str(path) for path in sources if IS_X86 or path.name not in X86_BACKENDS],
    # Without a compiler the install goes on, and the PyTorch references take over.
    optional=True,
)
commands = {"build_ext": BuildLibrary, "build_py": BuildPython, "bdist_wheel": AnyPythonWheel}
setup(ext_modules=[library], cmdclass=commands)
