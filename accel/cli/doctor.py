"""`accel doctor`: runs a small random model on every back end, against plain transformers."""

import copy
import importlib.util
import json
import platform
import subprocess
import sys
from typing import Any, NamedTuple

import torch
import transformers

import accel
from accel.compression.stages.kv import KVPart
from accel.config.kv import KVSettings
from accel.errors import first_line
from accel.hf import model as host
from accel.hf.adoption import adopt
from accel.hf.cache import CACHE_KEYWORD
from accel.resolve import Parts
from accel.sglang import TESTED_VERSION, versions
from quant import native
from quant.grids import Grid
from quant.kernels import backends, linear
from quant.methods import rrq
from quant.packed import PackedWeight

WORKS, ABSENT, FAILED = "ok", "unavailable", "FAILED"
# The largest relative error of the logits.
TOLERANCES = {"exact": 1e-3, "int4": 0.2, "rrq": 1e-3}
_NEEDS = {"avx2": "AVX2 and FMA", "avx512": "AVX-512 with VNNI"}


class Finding(NamedTuple):
    part: str
    state: str
    detail: str


def examine() -> list[Finding]:
    versions = (
        f"accel {accel.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    return [
        Finding("versions", WORKS, versions),
        Finding("CPU", WORKS, f"{platform.machine()}, {torch.get_num_threads()} threads"),
        *map(_try_backend, reversed(native.NATIVE_BACKENDS)),
        _try_backend(native.REFERENCE),
        _try_gpu(),
        *_try_sglang(),
    ]


def _try_sglang() -> list[Finding]:
    part = "SGLang plugin"
    if importlib.util.find_spec("sglang") is None:
        return [Finding(part, ABSENT, "SGLang is not installed here; scripts/serve installs it")]
    command = [sys.executable, "-P", "-m", "accel.sglang.report"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return [Finding(part, FAILED, done.stderr.strip().rpartition("\n")[2])]
    features = [_of_feature(**entry) for entry in json.loads(done.stdout.splitlines()[-1])]
    fitting = sum(finding.state == WORKS for finding in features)
    detail = f"{fitting} of {len(features)} features fit SGLang {versions.installed_version()}"
    if versions.is_untested():
        detail += f"; only {TESTED_VERSION} is tested, so each server checks itself as it starts"
    return [Finding(part, WORKS, detail), *features]


def _of_feature(name: str, hooks: int, problems: list[str], if_dropped: str) -> Finding:
    part = f"SGLang: {name}"
    if not problems:
        return Finding(part, WORKS, f"{hooks} hook{'s' * (hooks != 1)}")
    effect = if_dropped or "a server that needs it is refused"
    return Finding(part, ABSENT if if_dropped else FAILED, "; ".join([*problems, effect]))


def _try_backend(backend: str) -> Finding:
    part = f"{backend} kernels"
    if backend not in native.available_backends():
        return Finding(part, ABSENT, native.missing_reason() or f"this CPU lacks {_NEEDS[backend]}")
    with native.use_backend(backend):
        finding = _try_model(part, torch.device("cpu"))
    return finding._replace(detail=finding.detail + " (in use)" * (backend == native.cpu_backend()))


def _try_gpu() -> Finding:
    part, device = "GPU kernels", torch.device("cuda")
    if not torch.cuda.is_available():
        return Finding(part, ABSENT, "no CUDA device")
    if backends.backend_on(device) != backends.TRITON:
        reason = backends.missing_reason(device) or "ACCEL_KERNELS turns them off"
        return Finding(part, ABSENT, reason)
    finding = _try_model(part, device)
    return finding._replace(detail=f"{finding.detail} ({torch.cuda.get_device_name()})")


def _try_model(part: str, device: torch.device) -> Finding:
    try:
        errors = _logit_errors(device)
    except Exception as error:  # any failure is a finding
        return Finding(part, FAILED, first_line(error))
    state = WORKS if all(errors[kv] < limit for kv, limit in TOLERANCES.items()) else FAILED
    measured = ", ".join(f"{kv} {error:.0e}" for kv, error in errors.items())
    return Finding(part, state, f"transformers host, relative errors: {measured}")


@torch.no_grad()
def _logit_errors(device: torch.device) -> dict[str, float]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    plain = transformers.LlamaForCausalLM(config).to(device)
    ids = torch.randint(256, (1, 200), device=device)
    expected = plain(ids).logits[:, -8:]

    def error(model: Any) -> float:
        cache = {CACHE_KEYWORD: accel.new_cache(model)}
        model(ids[:, :-8], **cache)
        return float((model(ids[:, -8:], **cache).logits - expected).norm() / expected.norm())

    model = adopt(copy.deepcopy(plain))
    exact = error(model)
    settings = KVSettings.resolve({"kv": "int4", "recent": 16})
    host.use_parts(model, Parts(KVPart(settings, probe=ids[0].tolist())))
    rrq_error = max(_rrq_error(device, bits) for bits in (2, 4, 6, 8))
    return {"exact": exact, "int4": error(model), "rrq": rrq_error}


def _rrq_error(device: torch.device, bits: int) -> float:
    planes, scales = rrq.encode(torch.randn(100, 192))
    grid, codes, x = Grid(bits), rrq.joined(planes[: bits // 2]), torch.randn(9, 192)
    weight = PackedWeight(
        grid, (100, 192), lambda rows: (codes[rows], scales[rows]), device, x.dtype
    )
    expected = x @ grid.decode(codes, scales).T
    return float((linear(x.to(device), weight).cpu() - expected).norm() / expected.norm())
