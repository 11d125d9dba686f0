"""What every server with the plugin has, and our names in SGLang's registries."""

import os
from typing import Any

from accel.sglang import NAME, SKIP_SELF_CHECK, versions
from accel.sglang.features.base import AFTER, AROUND, BEFORE, STEP, Arguments, Feature, Hook
from accel.sglang.features.targets import ADDER, MANAGER
from accel.sglang.plan import Plan


def _always(plan: Plan) -> bool:
    return True


def _checks_itself(plan: Plan) -> bool:
    return versions.is_untested() and not os.environ.get(SKIP_SELF_CHECK)


def _with_warmup(plan: Plan, given: Any) -> Arguments:
    return {"warmups": ",".join(filter(None, (NAME, given.warmups)))}


FEATURES = (
    Feature(
        "accel's flags",
        _always,
        (
            Hook("server_args:ServerArgs.add_cli_args", AFTER, "flags:add_to_parser"),
            Hook("server_args:ServerArgs.from_cli_args", AFTER, "flags:keep_parsed"),
            Hook("arg_groups.validation_hook:validate_removed_options", STEP, "arguments:resolve"),
            Hook("arg_groups.serving_hook:handle_other_validations", STEP, "arguments:confirm"),
        ),
        at_load=True,
    ),
    Feature(
        "Engine's keywords",
        _always,
        (Hook("server_args:translate_renamed_kwargs", BEFORE, "flags:take_keywords"),),
        at_load=True,
        if_dropped="Engine takes no accel_ keywords",
    ),
    Feature(
        "checking requests",
        _always,
        (
            Hook(
                f"{MANAGER}._validate_one_request",
                BEFORE,
                "validation:check_fields",
                in_launcher=True,
            ),
            *(
                Hook(
                    f"managers.io_struct:{kind}ReqInput.normalize_batch_and_arguments",
                    AFTER,
                    "validation:check_adapter_names",
                    in_launcher=True,
                )
                for kind in ("Generate", "Embedding")
            ),
            Hook(
                f"{MANAGER}._create_tokenized_object",
                AFTER,
                "validation:check_tokenized",
                in_launcher=True,
            ),
        ),
        if_dropped="a bad request may end the server, as it may without accel",
    ),
    Feature(
        "embeddings beside token ids",
        _always,
        (Hook(f"{ADDER}.add_one_req", AROUND, "validation:batch_alike"),),
        if_dropped="a request with input_embeds may end the server, as it may without accel",
    ),
    Feature(
        "ranks that meet in a file",
        lambda plan: plan.rendezvous,
        (
            Hook(
                "distributed.bootstrap:_resolve_dist_init_method",
                AROUND,
                ".utils.loopback:meet_in_file",
                lambda plan: plan.rendezvous,
            ),
        ),
    ),
    Feature(
        "the self-check",
        _checks_itself,
        (
            Hook(
                f"{MANAGER}.__init__",
                AFTER,
                "self_check:EngineCheck.keep_manager",
                in_launcher=True,
            ),
            Hook(
                "entrypoints.engine:Engine._ensure_event_loop",
                AFTER,
                "self_check:EngineCheck.run",
                in_launcher=True,
            ),
        ),
        _with_warmup,
        setup=("self_check:add_warmup",),
    ),
    Feature(
        "accel's attention back end",
        lambda plan: plan.has_own_pool,
        setup=("registries:add_attention",),
    ),
    Feature(
        "attention for SGLang's drafters on a CPU",
        lambda plan: plan.is_cpu and plan.algorithm,
        setup=("registries:add_blocks_attention",),
    ),
    Feature(
        "accel's speculative algorithm",
        lambda plan: plan.methods.draft,
        setup=("registries:add_algorithm",),
    ),
)
