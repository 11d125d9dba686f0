"""Runs in the launcher: keeps SGLang's drafts to chains that our pool can verify."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.hf_transformers import get_config
from sglang.srt.speculative.dflash_utils import is_dmtp_draft_config, parse_dflash_draft_config

from accel.errors import AccelError
from accel.io import hub
from accel.sglang import BLOCKS_BACKEND
from accel.sglang.cpu.platform import PortableCPU
from accel.sglang.plan import Plan
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

ALGORITHMS = ("DFLASH", "EAGLE", "EAGLE3", "NEXTN")
# SGLang's own choice wherever it picks a chain.
DEFAULT_STEPS = 3
# Server arguments that must keep these values: over our pool, on a CPU, and with weights of ours.
_OVER_POOL = {
    "enable_mixed_chunk": False,
    "enable_multi_layer_eagle": False,
    "speculative_adaptive": False,
}
_ON_CPU = {
    "enable_watermark": False,
    "speculative_accept_threshold_acc": 1.0,
    "speculative_accept_threshold_single": 1.0,
    "speculative_use_rejection_sampling": False,
}
_WITH_OUR_WEIGHTS = {"speculative_token_map": None}
# SGLang turns multi-layer EAGLE on for these by itself.
_MULTI_LAYER = ("GigaChat35", "MiMoV2", "Step3p")
# These have prediction heads that their configs need not mention.
_UNCOUNTED_HEADS = ("exaone", "intern_s2", "nemotron_h", "qwen3_5", "qwen3_next", "qwen4")
_FLASHINFER_HEADS = (64, 128, 256)
_FLASHINFER_LATENT = 512


def resolve(plan: Plan, given: Any) -> dict[str, Any]:
    """The server arguments that the user's algorithm needs. Raises if it cannot work."""
    # Without our pool or our platform, the cache and the attention are all SGLang's.
    is_stock = not (plan.has_own_pool or plan.is_cpu)
    _check_methods(plan)
    if is_stock and not plan.is_packed:
        return {}
    if plan.algorithm not in ALGORITHMS:
        raise AccelError(
            f"accel does not go with SGLang's {plan.algorithm}; it runs {', '.join(ALGORITHMS)}"
        )
    draft = _draft_config(plan, given)
    needed: dict[str, Any] = {}
    if plan.is_cpu or plan.is_packed:
        _require(given, _WITH_OUR_WEIGHTS, "on a CPU or with packed weights")
        if plan.algorithm == "DFLASH":
            _check_plain_dflash(draft, given.speculative_draft_model_path)
    if plan.is_packed and given.speculative_draft_model_quantization is None:
        # SGLang would read the quantization of the target's body into the drafter's config.
        needed["speculative_draft_model_quantization"] = "unquant"
    if is_stock:
        return needed
    _require(given, _OVER_POOL | (_ON_CPU if plan.is_cpu else {}), "here")
    if os.environ.get("SGLANG_RAGGED_VERIFY_MODE", "static") != "static":
        raise AccelError("accel verifies SGLang's drafts whole: unset SGLANG_RAGGED_VERIFY_MODE")
    needed |= _block(given, draft) if plan.algorithm == "DFLASH" else _chain(given, draft)
    if not plan.has_own_pool:
        # The CPU platform's own attention has one table of slots for all layers.
        needed["disable_hybrid_swa_memory"] = True
    return needed | {"speculative_draft_attention_backend": _draft_backend(plan, given, draft)}


def on_our_platform(original: Callable[[Any], None], server_args: Any) -> None:
    """Around DFLASH's checks. The launcher has picked its platform before it has read our flags."""
    plan, launchers = Plan.inherited(), speculative_hook.current_platform
    if plan and plan.is_cpu:
        speculative_hook.current_platform = PortableCPU()
    try:
        original(server_args)
    finally:
        speculative_hook.current_platform = launchers


def _check_methods(plan: Plan) -> None:
    ours = {
        "--learn": plan.learning,
        "accel's own drafts; turn them off with --draft none": plan.methods.draft,
        # The drafter's KV sits in the target's slots, which eviction compacts and frees.
        "eviction; use --draft": plan.methods.eviction,
    }
    for name, is_on in ours.items():
        if is_on:
            raise AccelError(f"SGLang's {plan.algorithm} does not go with {name}")


def _require(given: Any, values: dict[str, Any], where: str) -> None:
    for name, value in values.items():
        if getattr(given, name) not in (None, value):
            flag = "--" + name.replace("_", "-")
            raise AccelError(f"accel does not run SGLang's speculation with {flag} {where}")


def _draft_config(plan: Plan, given: Any) -> Any:
    """The drafter's transformers config. That of prediction heads is the target's."""
    path, revision = given.speculative_draft_model_path, given.speculative_draft_model_revision
    uses_heads = path in (None, given.model_path)
    if uses_heads and plan.algorithm in ("DFLASH", "EAGLE3"):
        raise AccelError(f"{plan.algorithm} needs a drafter in --speculative-draft-model-path")
    if uses_heads and plan.is_packed:
        raise AccelError("accel does not run the prediction heads of a packed checkpoint")
    if uses_heads:
        path, revision = plan.model or given.model_path, given.revision
    try:
        config = get_config(path, given.trust_remote_code, revision)
    except Exception as error:  # the hub's and the validators' errors have no common base
        raise AccelError(f"cannot read the config of {path}: {hub.reason_of(error)}") from error
    counts = [getattr(c, "num_nextn_predict_layers", 0) for c in (config, config.get_text_config())]
    if uses_heads and not (any(counts) or config.model_type.startswith(_UNCOUNTED_HEADS)):
        raise AccelError(
            f"{path} has no prediction heads; name a drafter in --speculative-draft-model-path"
        )
    return config


def _check_plain_dflash(draft: Any, path: str) -> None:
    """The others run kernels of their own on the target's dense embedding and head."""
    parsed = parse_dflash_draft_config(draft_hf_config=draft)
    extras = {
        "a candidate selector": parsed.selector_rank,
        "convolutions": parsed.conv_kernel_size,
        "a Domino head": parsed.is_domino or parsed.corrector,
        "a LiLiCorr head": "LiLiCorr" in _architecture(draft),
        "DMTP": is_dmtp_draft_config(draft),
        "MLA": parsed.is_mla,
        "learned sinks": parsed.attention_sink_bias,
        "a mask embedding": Path(path, "mask_embedding.pt").exists(),
    }
    for name, is_there in extras.items():
        if is_there:
            raise AccelError(
                f"a DFLASH drafter with {name} does not run on a CPU or with packed weights"
            )


def _block(given: Any, draft: Any) -> dict[str, Any]:
    width = given.speculative_dflash_block_size or given.speculative_num_draft_tokens
    if width is None:
        width = parse_dflash_draft_config(draft_hf_config=draft).block_size
    if width is not None:
        _check_width(width)
    return {}


def _chain(given: Any, draft: Any) -> dict[str, Any]:
    if _architecture(draft).startswith("Gemma4") and "Assistant" in _architecture(draft):
        raise AccelError("Gemma 4's assistant (FROZEN_KV_MTP) reads the target's KV as floats")
    if _architecture(draft).startswith(_MULTI_LAYER):
        raise AccelError(f"accel does not run the multi-layer EAGLE of {_architecture(draft)}")
    if (topk := given.speculative_eagle_topk) not in (None, 1):
        # Accepting a branch would move tokens, and a page's codes cannot be moved.
        raise AccelError(f"accel verifies chains, not trees: --speculative-eagle-topk is {topk}")
    steps, width = given.speculative_num_steps, given.speculative_num_draft_tokens
    if steps is None:
        steps = DEFAULT_STEPS if width is None else width - 1
    _check_width(steps + 1)
    return {
        "speculative_eagle_topk": 1,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": steps + 1,
    }


def _check_width(width: int) -> None:
    """A rejected block must not have overwritten the residual window."""
    if not 2 <= width <= MAX_DECODE_TOKENS:
        raise AccelError(
            f"accel verifies blocks of 2 to {MAX_DECODE_TOKENS} tokens, not {width}: set "
            "--speculative-num-draft-tokens, which for EAGLE is --speculative-num-steps plus 1"
        )


def _draft_backend(plan: Plan, given: Any, draft: Any) -> str:
    """Left to itself, SGLang would give the drafter the target's backend, which needs our pool."""
    asked: str | None = given.speculative_draft_attention_backend
    if asked and (asked != BLOCKS_BACKEND if plan.is_cpu else asked.startswith("accel")):
        raise AccelError(f"the drafter cannot use --speculative-draft-attention-backend {asked}")
    if plan.is_cpu:
        return BLOCKS_BACKEND
    text = draft.get_text_config()
    if latent := getattr(text, "kv_lora_rank", None):
        fits = latent == _FLASHINFER_LATENT
    else:
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        has_sinks = (getattr(draft, "dflash_config", None) or {}).get("attention_sink_bias")
        fits = size in _FLASHINFER_HEADS and not has_sinks
    return asked or ("flashinfer" if fits and importlib.util.find_spec("flashinfer") else "triton")


def _architecture(config: Any) -> str:
    return str((config.architectures or [""])[0])
