"""Documents that are read once."""

from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import AFTER, AROUND, BEFORE, Arguments, Feature, Hook
from accel.sglang.features.targets import ADDER, MANAGER, UPDATER
from accel.sglang.plan import Plan

_OURS = "documents.joining:Documents"
_SCHEDULER = "managers.scheduler:Scheduler"


def _arguments(plan: Plan, given: Any) -> Arguments:
    obstacles = {
        "--disable-radix-cache": given.disable_radix_cache,
        "--skip-tokenizer-init": given.skip_tokenizer_init,
        "SGLang's own drafters, whose caches would lack the documents": plan.algorithm,
        "LoRA adapters": plan.has_lora,
        "a model with sliding windows": plan.has_windows,
    }
    for name, is_there in obstacles.items():
        if is_there:
            raise AccelError(f"--document-dir does not go with {name}")
    return {"enable_cache_report": True}


FEATURES = (
    Feature(
        "documents",
        lambda plan: plan.documents,
        (
            Hook(
                f"{MANAGER}._create_tokenized_object",
                AFTER,
                "document_marks:mark",
                in_launcher=True,
            ),
            Hook(f"{_SCHEDULER}.__init__", AFTER, f"{_OURS}.attach"),
            Hook(f"{ADDER}.add_one_req", AROUND, f"{_OURS}.hold_back"),
            Hook(f"{_SCHEDULER}.get_new_batch_prefill", BEFORE, f"{_OURS}.advance"),
            Hook(f"{UPDATER}.record_weight_version_after_update", AFTER, f"{_OURS}.after_update"),
            Hook(f"{UPDATER}.end_weight_update", AFTER, f"{_OURS}.after_update"),
        ),
        _arguments,
    ),
)
