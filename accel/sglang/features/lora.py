"""SGLang's LoRA adapters."""

import os
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.io.adapter_files import CONFIG
from accel.io.json_files import read_json
from accel.sglang import NAME, native
from accel.sglang.features.base import AROUND, BEFORE, Arguments, Feature, Hook
from accel.sglang.features.targets import RUNNER
from accel.sglang.lora.configs import check_config
from accel.sglang.plan import Plan

_MANAGER = "lora.lora_manager:LoRAManager"
_PLAN_STREAM = "SGLANG_ENABLE_OVERLAP_PLAN_STREAM"


def _check_adapters(plan: Plan, given: Any) -> Arguments:
    """Those on the hub, and all tensors, are checked as they are loaded."""
    if plan.model_spec and plan.model_spec.model_type == "gpt2":
        raise AccelError("SGLang has no LoRA for GPT-2")
    if native.class_path(plan, given) is None:
        raise AccelError("SGLang has no LoRA for its transformers fallback; merge the adapter")
    entries = given.lora_paths or ()
    for entry in entries.values() if isinstance(entries, dict) else entries:
        path = str(entry.get("lora_path") if isinstance(entry, dict) else entry).split("=", 1)[-1]
        if Path(path, CONFIG).is_file():
            check_config(read_json(Path(path, CONFIG)), path)
        elif os.path.exists(path) or path.startswith((".", "/", "~")):
            raise AccelError(f"{path} is not an adapter's folder: it has no {CONFIG}")
    if not entries and not (given.max_lora_rank and given.lora_target_modules):
        raise AccelError(
            "without --lora-paths, LoRA needs --max-lora-rank and --lora-target-modules"
        )
    return {}


def _on_cpu(plan: Plan, given: Any) -> Arguments:
    if given.enable_lora_overlap_loading:
        raise AccelError("--enable-lora-overlap-loading needs a GPU")
    # The first is SGLang's default.
    if given.lora_backend not in ("csgmv", "torch_native", NAME):
        raise AccelError(f"--lora-backend {given.lora_backend} needs a GPU")
    return {"lora_backend": NAME}


def _with_drafts(plan: Plan, given: Any) -> Arguments:
    if os.environ.get(_PLAN_STREAM, "").lower() in ("1", "true", "yes", "y"):
        raise AccelError(f"LoRA with drafts does not go with {_PLAN_STREAM}")
    return {}


FEATURES = (
    Feature(
        "LoRA",
        lambda plan: plan.has_lora,
        (
            Hook(f"{RUNNER}.init_lora_manager", AROUND, "lora.wrapping:wrap"),
            Hook(f"{_MANAGER}.init_lora_modules", BEFORE, "lora.wrapping:spare_plain_head"),
            Hook("lora.layers:ParallelLMHeadWithLoRA.forward", AROUND, "lora.wrapping:run_head"),
            Hook(f"{_MANAGER}.load_lora_weights", AROUND, "lora.adapters:load"),
            Hook(f"{_MANAGER}.load_lora_weights_from_tensors", AROUND, "lora.adapters:load"),
            Hook("lora.lora:LoRAAdapter._process_weight", AROUND, "lora.adapters:read_tensor"),
            Hook(
                "managers.tokenizer_manager:TokenizerManager._validate_one_request",
                BEFORE,
                "lora.adapters:check_key",
                in_launcher=True,
            ),
            Hook(
                "managers.tp_worker:TpModelWorker.forward_batch_generation",
                BEFORE,
                "lora.steps:forget_routing",
            ),
        ),
        _check_adapters,
    ),
    Feature(
        "LoRA on a CPU",
        lambda plan: plan.has_lora and plan.is_cpu,
        arguments=_on_cpu,
        setup=("lora.cpu_backend:register",),
    ),
    Feature(
        "LoRA with drafts",
        lambda plan: plan.has_lora and plan.methods.draft,
        (
            Hook(
                "arg_groups.lora_hook:check_lora_speculative_compatibility",
                AROUND,
                "lora.drafts:allow",
                in_launcher=True,
            ),
        ),
        _with_drafts,
    ),
)
