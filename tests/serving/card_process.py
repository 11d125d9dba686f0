"""Gives one of a server's processes the pretended GPU, for good, before it imports SGLang."""

import functools
import importlib
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import wrapt
from torch.utils._pytree import tree_leaves

from accel.utils import vision_ops
from bench.gpu.server import stand_ins
from tests.card import Card, graphs
from tests.card.tensors import OnCard
from tests.serving import marlin

ROOT = Path(__file__).parents[2]
_PLUMBING = ("/torch/", "/tests/card/", __file__)


class ServerCard(Card):
    def note(self, kind, name):
        if kind in ("syncs", "uploads", "downloads"):
            name = f"{name} at {_caller()}"
        super().note(kind, name)

    def _cuda(self):
        given = super()._cuda()
        properties = given["get_device_properties"]()
        properties.is_integrated, properties.uuid, properties.warp_size = False, "pretended", 32
        properties.shared_memory_per_block_optin = 227 << 10
        return given | {
            "StreamContext": lambda stream: nullcontext(),
            "default_stream": given["current_stream"],
            "graph_pool_handle": graphs.Pool,
            "manual_seed_all": lambda seed: None,
            "is_initialized": lambda: True,
        }


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def start():
    # These look at the real build of torch when they are imported.
    vision_ops.declare_if_missing()
    for name in ("torch._dynamo", "torchvision"):
        importlib.import_module(name)

    card = ServerCard().__enter__()
    torch.version.cuda = "13.0"
    torch._C._get_accelerator = lambda: torch.device("cuda")
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    OnCard.record_stream = lambda tensor, stream: None
    # It caches the functions that a default device applies to, and must see the real one. Otherwise
    # transformers would not know that it builds on the meta device, and leave RoPE's tables empty.
    importlib.import_module("torch.utils._device")._device_constructors()
    torch.tensor = functools.partial(_tensor, torch.tensor)
    torch.Generator = _Generator
    _launch_on(card)
    _stand_in_for_speculation()
    _stand_in_for_marlin()
    _interpret_intrinsics()
    stand_ins.install(may_compile=False)
    # A graph here keeps its tensors alive anyway.
    stand_ins.FUNCTIONS["weak_ref_tensor"] = torch.Tensor.detach
    _after_import("kernels.fused_op", "BaseFusedOp.forward", _or_native)
    _turn_off("srt.layers.attention.mamba.causal_conv1d", "_HAS_CONV1D_KERNEL")
    _turn_off("srt.layers.attention.hybrid_linear_attn_backend", "_REPLAY_USE_PTX")
    _after_import("kernels.ops.attention.fla.utils", "custom_device_ctx", lambda *_: nullcontext())
    _after_import("srt.distributed.bootstrap", "_resolve_backend", lambda *_, **__: "gloo")
    full_graphs = "srt.model_executor.runner_backend.full_cuda_graph_backend"
    _after_import(full_graphs, "_upload_cuda_graph", lambda *_: None)
    _after_import("srt.managers.scheduler", "Scheduler.run_batch", functools.partial(_record, card))


def _tensor(make, *args, pin_memory=False, **kwargs):
    """`torch.tensor` pins its memory where the card cannot see it."""
    made = make(*args, **kwargs)
    return made.pin_memory() if pin_memory else made


def _after_import(module, name, wrapper):
    """`wrapper` takes the original and its arguments."""

    def patch(imported):
        wrapt.wrap_function_wrapper(imported, name, lambda f, _, a, k: wrapper(f, *a, **k))

    wrapt.register_post_import_hook(patch, f"sglang.{module}")


def _turn_off(module, switch):
    """SGLang then takes its portable Triton kernel."""
    wrapt.register_post_import_hook(lambda x: setattr(x, switch, False), f"sglang.{module}")


def _or_native(forward, *args, **kwargs):
    """A fused operator whose kernel has no stand-in takes SGLang's own PyTorch form."""
    try:
        return forward(*args, **kwargs)
    except NotImplementedError:
        return forward.__self__.forward_native(*args, **kwargs)


def _stand_in_for_speculation():
    """Greedy verification alone: SGLang's sampling kernels are compiled ones."""

    def verify(compiled, **tensors):
        spec_tree = importlib.import_module("sglang.kernels.ops.speculative.spec_tree")
        spec_tree.verify_tree_greedy_triton(*tensors.values())

    _after_import("kernels.ops.speculative.tree", "verify_tree_greedy", verify)
    _after_import("kernels.ops.sampling", "_use_jit_softmax", lambda _: False)
    _after_import(
        "srt.speculative.dflash_utils", "is_dflash_sampling_verify_available", lambda _: False
    )


def _stand_in_for_marlin():
    multiply = functools.partial(marlin.multiply, float(os.environ.get(marlin.GAIN, 1)))
    _after_import("kernels.ops.gemm.gptq_marlin", "gptq_marlin_gemm", multiply)
    _after_import(
        "kernels.ops.quantization.gptq_marlin_repack", "gptq_marlin_repack", marlin.repack
    )
    scheme = "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16"
    wrapt.register_post_import_hook(marlin.take_plain_parameters, scheme)


def _launch_on(card):
    """SGLang launches its Triton kernels itself, and lets Triton time their configurations."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *arguments, grid, warmup, **options):
        if any(isinstance(x, OnCard) for x in tree_leaves((arguments, options))):
            return None if warmup else card.launch(kernel, grid, arguments, options)
        return interpret(kernel, *arguments, grid=grid, warmup=warmup, **options)

    InterpretedFunction.run = run
    Autotuner.run = lambda self, *a, **k: self.fn.run(*a, **k, **self.configs[0].all_kwargs())


def _interpret_intrinsics():
    """Those of CUDA that SGLang's kernels use, and Triton's interpreter lacks."""
    from triton import language
    from triton.language.extra import cuda

    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None
    cuda.libdevice.mul_rn = lambda a, b: a * b

    def look_up_late(module):
        """It has its own names for functions that the interpreter replaces at each launch."""
        for name in ("exp", "exp2", "log", "log2"):
            setattr(module, name, lambda x, name=name: getattr(language, name)(x))

    def count_in_tensors(module):
        """Its kernel casts a loop's counter, which the interpreter leaves an int."""
        module.range = lambda count: (language.full((), n, language.int32) for n in range(count))

    wrapt.register_post_import_hook(
        count_in_tensors, "sglang.kernels.ops.attention.fla.chunk_delta_h"
    )
    wrapt.register_post_import_hook(look_up_late, "sglang.kernels.ops.attention.fla.op")


def _record(card, run_batch, batch, *args, **kwargs):
    about = {"mode": batch.forward_mode.name, "requests": len(batch.reqs)}
    with card.counting() as counts:
        result = run_batch(batch, *args, **kwargs)
    with open(os.environ["ACCEL_CARD_PASSES"], "a") as file:
        print(json.dumps(about | vars(counts)), file=file)
    return result


def _caller():
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in _PLUMBING):
        frame = frame.f_back
    path = frame.f_code.co_filename.rpartition("site-packages/")[2].removeprefix(f"{ROOT}/")
    return f"{path}:{frame.f_lineno}"
