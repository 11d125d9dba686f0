"""The table of all hooks into SGLang. Its private names are patched nowhere else."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from accel.errors import AccelError, first_line
from accel.sglang import BLOCKS_BACKEND, NAME, flags
from accel.sglang.plan import Plan
from accel.utils import loopback

BEFORE, AFTER, AROUND, REPLACE = HookType.BEFORE, HookType.AFTER, HookType.AROUND, HookType.REPLACE


class Hook(NamedTuple):
    """`target` is `module:name`, relative to `sglang.srt`."""

    target: str
    kind: Any
    function: Callable[..., Any]


def table(plan: Plan) -> list[Hook]:
    """The hooks that a plan needs."""
    from accel.sglang import aux_hidden, eviction, packed_layers, validation, worker
    from accel.sglang.cpu import fallbacks, weights
    from accel.sglang.host import Host, capture_unless_broken

    host = Host(plan)
    meet = functools.partial(loopback.meet_in_file, plan.rendezvous or "")
    narrow = functools.partial(weights.create_narrow, plan.weight_dtype)
    capture = functools.partial(aux_hidden.capture, plan.aux_layers or [])
    loading = packed_layers.Loading(plan.model, plan.methods.weights)
    sizing = "mem_cache.kv_cache_configurator:KVCacheConfigurator"
    updates = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
    parts = "model_executor.model_runner_components"
    runner = "model_executor.model_runner:ModelRunner"
    exporter = f"{parts}.weight_exporter:WeightExporter"
    admission = "managers.scheduler_components.prefill_admission"
    fused_write = "layers.attention.fused_set_kv_buffer:enable_fused_set_kv_buffer"
    truncated_draw = "top_k_top_p_min_p_sampling_from_probs_torch"
    unquantized = "layers.quantization.unquant:Unquantized"
    stock_pool = "mem_cache.memory_pool:MHATokenToKVPool"
    stock_drafts = "speculative.dflash_worker_v2:DFlashWorkerV2"
    cpu_padding = "configs.update_config:adjust_config_with_unaligned_cpu_tp"
    adder, scheduling = f"{admission}:PrefillAdder", host.scheduling
    allocator = "mem_cache.allocator.base:BaseTokenToKVPoolAllocator"
    paged = "mem_cache.allocator.paged:PagedTokenToKVPoolAllocator"
    running = f"{adder}._get_running_request_total_token_offset"
    groups = [
        (True, [Hook(f"{adder}.add_one_req", AROUND, validation.batch_alike)]),
        (plan.rendezvous, [Hook("distributed.bootstrap:_resolve_dist_init_method", AROUND, meet)]),
        (plan.is_cpu, [
            Hook("distributed.bootstrap:_bind_threads_if_cpu", REPLACE, fallbacks.share_threads),
            Hook("distributed.bootstrap:_init_cpu_threads_env", REPLACE, fallbacks.nothing),
            Hook("mem_cache.allocation:get_last_loc", REPLACE, fallbacks.last_slots),
            Hook("mem_cache.allocation:assign_req_to_token_pool_func", REPLACE, fallbacks.assign),
            Hook("layers.sampler:multinomial_with_seed", REPLACE, fallbacks.draw_seeded),
            Hook("sampling.penalties:apply_scaling_penalties", AROUND, fallbacks.uncompiled),
        ]),
        (plan.is_cpu and plan.settings, [
            Hook(f"{unquantized}LinearMethod.create_weights", BEFORE, narrow),
            Hook(f"{unquantized}EmbeddingMethod.create_weights", BEFORE, narrow),
            Hook(f"layers.sampler:{truncated_draw}", AROUND, fallbacks.draw_from_head),
            Hook(f"{runner}.load_model", AFTER, host.adopt_weights),
            Hook(f"{runner}.check_weights", AROUND, host.with_dense_weights),
            Hook(f"{exporter}.get_weights_by_name", AROUND, host.with_dense_weights),
            Hook(f"{exporter}.save_sharded_model", AROUND, host.with_dense_weights),
            Hook(f"{exporter}.save_remote_model", AROUND, host.with_dense_weights),
            Hook(f"{exporter}.send_weights_to_remote_instance", AROUND, host.with_dense_weights),
            Hook(f"{updates}.update_weights_from_ipc", AROUND, host.with_dense_weights),
        ]),
        (plan.is_cpu and not plan.is_packed, [Hook(cpu_padding, AFTER, fallbacks.restore_heads)]),
        (plan.is_packed, [
            Hook(cpu_padding, REPLACE, packed_layers.unpadded),
            Hook(f"{unquantized}LinearMethod.create_weights", AROUND, loading.create_nothing),
            Hook(f"{unquantized}EmbeddingMethod.create_weights", AROUND, loading.create_nothing),
            Hook("model_loader.loader:DefaultModelLoader._get_all_weights", AFTER, loading.read),
            *(
                Hook(f"{updates}.{name}", REPLACE, packed_layers.refusal(name))
                for name in packed_layers.UPDATES
            ),
        ]),
        (plan.has_own_pool, [
            Hook(f"{sizing}._resolve_memory_pool_config", REPLACE, host.size_pool),
            Hook(f"{sizing}._build_mha_kv_pool", REPLACE, host.build_pool),
            Hook(f"{parts}.cuda_graph_setup:capture_decode_graph", AROUND, capture_unless_broken),
            Hook(fused_write, REPLACE, fallbacks.nothing),
            Hook("managers.req:Req._compute_max_prefix_len", AFTER, host.limit_prefix),
            Hook("managers.tp_worker:TpModelWorker.forward_batch_generation", AROUND, host.run),
            Hook("mem_cache.common:checkpoint_kv_cache", AROUND, host.keep_private),
            Hook("managers.scheduler:Scheduler.flush_cache", AFTER, host.after_flush),
            Hook(f"{updates}.record_weight_version_after_update", AFTER, host.after_update),
            Hook(f"{updates}.end_weight_update", AFTER, host.after_update),
        ]),
        (plan.methods.eviction, [
            Hook(f"{adder}._prefill_charge", AFTER, scheduling.charge_prompt),
            Hook(f"{adder}._update_prefill_budget", BEFORE, scheduling.charge_admitted),
            Hook(running, AFTER, scheduling.charge_running),
            Hook(f"{adder}._exact_length", AFTER, scheduling.grows_to_its_end),
            Hook("managers.utils:get_request_length_limits", BEFORE, scheduling.lift_length_limit),
            Hook(f"{allocator}.max_new_tokens_for_memory", BEFORE, scheduling.lift_answer_limit),
            Hook("mem_cache.common:release_kv_cache", BEFORE, scheduling.release),
            Hook(f"{paged}._release_page_ids", BEFORE, eviction.skip_gaps),
        ]),
        (plan.methods.scan, [
            Hook("mem_cache.common:release_kv_cache", BEFORE, host.release_indexes),
        ]),
        (plan.methods.draft, [
            Hook("sampling.sampling_params_pool:_any_row_with_seed", REPLACE, worker.has_seeds),
        ]),
        (plan.aux_layers, [Hook(f"{runner}.init_attention_backends", BEFORE, capture)]),
        (plan.is_cpu and not plan.settings, [
            Hook(f"{stock_pool}._init_kv_copy_and_warmup", REPLACE, fallbacks.copy_in_torch),
            Hook(f"{stock_drafts}.forward_batch_generation", AROUND, fallbacks.without_streams),
        ]),
    ]  # fmt: skip
    return [hook for is_needed, hooks in groups if is_needed for hook in hooks]


def add_flags(resolve: Callable[..., None], confirm: Callable[..., None]) -> None:
    """`resolve` runs early in SGLang's resolution of its arguments, and `confirm` late."""
    _apply([
        Hook("server_args:ServerArgs.add_cli_args", AFTER, flags.add_to_parser),
        Hook("server_args:ServerArgs.from_cli_args", AFTER, flags.keep_parsed),
        Hook("server_args:translate_renamed_kwargs", BEFORE, flags.take_keywords),
    ])  # fmt: skip
    register_resolution_hook("validate_removed_options")(resolve)
    register_resolution_hook("handle_other_validations")(confirm)


def check(plan: Plan) -> None:
    """For the launcher, which runs no model: register our names and check that targets exist."""
    _register_names()
    _hook_validation()
    for hook in table(plan):
        try:
            pkgutil.resolve_name(f"sglang.srt.{hook.target}")
        except (ImportError, AttributeError) as error:
            raise _failure(hook, error) from error


def install(plan: Plan) -> None:
    _register_names()
    _hook_validation()
    _apply(table(plan))


def _apply(hooks: list[Hook]) -> None:
    for hook in hooks:
        target = "sglang.srt." + hook.target.replace(":", ".")
        try:
            # `apply_hooks` only logs a failure, and skips a target that another plugin has hooked.
            HookRegistry._apply_target(target, [(hook.kind, hook.function, None)])
        except Exception as error:
            raise _failure(hook, error) from error


def _failure(hook: Hook, error: Exception) -> AccelError:
    return AccelError(f"cannot hook SGLang's {hook.target}: {first_line(error)}")


@functools.cache
def _hook_validation() -> None:
    """Validate requests, which arrive in the launcher or in workers that inherit the plan."""
    from accel.sglang import validation

    manager = "managers.tokenizer_manager:TokenizerManager"
    _apply([
        Hook(f"{manager}._validate_one_request", BEFORE, validation.check_fields),
        Hook(f"{manager}._create_tokenized_object", AFTER, validation.check_tokenized),
    ])  # fmt: skip


@functools.cache
def _register_names() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from accel.sglang.backend import Backend
    from accel.sglang.cpu.blocks_backend import BlocksBackend
    from accel.sglang.worker import Algorithm, Worker

    register_attention_backend(NAME)(Backend)
    register_attention_backend(BLOCKS_BACKEND)(BlocksBackend)
    add_draft_attention_backend_choices([BLOCKS_BACKEND])
    SpeculativeAlgorithm.register(NAME, supports_overlap=True, spec_class=Algorithm)(
        lambda server_args: Worker
    )
