"""The ways that accel is built and installed. Each runs outside the checkout, without a network."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from quant import native
from tests.commands.running import in_subprocess

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[1]
PACKAGES = {"accel", "bench", "drafters", "kvcache", "quant"}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="GCC is not installed")
# What is tested here is the packaging, which need not wait for the optimiser.
QUICK = {"CXXFLAGS": "-O0"}


def check(*arguments, cwd=None, **variables):
    result = in_subprocess(*arguments, cwd=cwd, env=os.environ | variables)
    assert result.code == 0, result.out[-3000:] + result.err[-3000:]
    return result


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def install(requirement, target, **variables):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--target", target)
    check(sys.executable, "-m", "pip", "install", *options, requirement, **variables)
    return {"cwd": target.parent, "PYTHONPATH": str(target)}


@needs_compiler
def test_a_wheel_built_from_the_sdist_runs(source, tmp_path, llama):
    check(sys.executable, "-m", "build", "--no-isolation", cwd=source, **QUICK)
    (wheel,) = source.glob("dist/accel_llm-*-py3-none-*.whl")
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in packages if "." not in name} == PACKAGES
    data = {
        "tuning.json",
        "templates.toml",
        "sglang_batches.jsonl",
        "model.safetensors",
        "gather.cu",
    }
    assert data <= {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}

    place = install(wheel, tmp_path / "site")
    answer = check(tmp_path / "site/bin/accel", "generate", llama, "Hi", "--kv", "int4", **place)
    assert f"{native.cpu_backend()} kernels" in answer.err
    origin = check(sys.executable, "-c", "import quant; print(quant.__file__)", **place)
    assert origin.out.startswith(str(tmp_path / "site"))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_installs_even_without_a_compiler(source, tmp_path, llama):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        check(*git, *step)
    place = install(f"git+{source.as_uri()}", tmp_path / "site", CC="/absent", CXX="/absent")
    accel = tmp_path / "site/bin/accel"
    answer = check(accel, "generate", llama, "Hi", "--max-new-tokens", 3, **place)
    assert answer.err.count("the native library was not built") == 1
    assert "reference kernels" in answer.err
    findings = json.loads(check(accel, "doctor", "--json", **place).out)
    assert {"part": "portable kernels", "state": "unavailable"}.items() < findings[4].items()


@needs_compiler
def test_the_kernels_pass_under_address_sanitizer(source):
    def runtime(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    if not os.path.isabs(runtime("libasan.so")):
        pytest.skip("this compiler has no AddressSanitizer")
    flags = dict.fromkeys(("CFLAGS", "CXXFLAGS", "LDFLAGS"), "-O1 -fsanitize=address")
    check(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, **flags)
    library = source / "quant/libaccel.so"
    assert b"__asan_report_load" in library.read_bytes()
    result = check(
        *(
            sys.executable,
            "-m",
            "pytest",
            "tests/kernels",
            "tests/drafting/test_network.py",
            "-qsrf",
            "-k",
            "not reference- and not triton",
        ),
        cwd=ROOT,
        ACCEL_LIBRARY=str(library),
        # C++ exceptions are intercepted only if their runtime is loaded this early too.
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
    )
    # A library that failed to load would leave only skipped tests.
    assert int(re.search(r"(\d+) passed", result.out)[1]) > 100
