"""Applies the features' hooks to SGLang."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from accel.errors import AccelError, first_line
from accel.sglang import BLOCKS_BACKEND, NAME, features
from accel.sglang.features.base import AFTER, BEFORE, Hook
from accel.sglang.plan import Plan

# The classes whose methods are hooks, each with its one instance in this process.
_instances: dict[type, Any] = {}


def add_flags(resolve: Callable[..., None], confirm: Callable[..., None]) -> None:
    """`resolve` runs early in SGLang's resolution of its arguments, and `confirm` late."""
    _apply([
        Hook("server_args:ServerArgs.add_cli_args", AFTER, "flags:add_to_parser"),
        Hook("server_args:ServerArgs.from_cli_args", AFTER, "flags:keep_parsed"),
        Hook("server_args:translate_renamed_kwargs", BEFORE, "flags:take_keywords"),
    ])  # fmt: skip
    register_resolution_hook("validate_removed_options")(resolve)
    register_resolution_hook("handle_other_validations")(confirm)


def check(plan: Plan) -> None:
    """For the launcher, which runs no model: register our names and check that targets exist."""
    _register_names()
    _hook_validation()
    for hook in _needed_by(plan):
        try:
            pkgutil.resolve_name(f"sglang.srt.{hook.target}")
        except (ImportError, AttributeError) as error:
            raise _failure(hook, error) from error


def install(plan: Plan) -> None:
    _register_names()
    _hook_validation()
    _apply(_needed_by(plan), plan)


def _needed_by(plan: Plan) -> list[Hook]:
    return [hook for feature in features.needed_by(plan) for hook in feature.hooks]


def _apply(hooks: Iterable[Hook], plan: Plan | None = None) -> None:
    for hook in hooks:
        target = "sglang.srt." + hook.target.replace(":", ".")
        try:
            # `apply_hooks` only logs a failure, and skips a target that another plugin has hooked.
            HookRegistry._apply_target(target, [(HookType[hook.kind], _function(hook, plan), None)])
        except Exception as error:
            raise _failure(hook, error) from error


def _function(hook: Hook, plan: Plan | None) -> Any:
    module, _, name = hook.function.partition(":")
    owner, _, method = name.partition(".")
    function = getattr(importlib.import_module(f".{module}", __package__), owner)
    if method:
        if function not in _instances:
            _instances[function] = function(plan)
        function = operator.attrgetter(method)(_instances[function])
    return functools.partial(function, hook.bound(plan)) if hook.bound and plan else function


def _failure(hook: Hook, error: Exception) -> AccelError:
    return AccelError(f"cannot hook SGLang's {hook.target}: {first_line(error)}")


@functools.cache
def _hook_validation() -> None:
    """Validate requests, which arrive in the launcher or in workers that inherit the plan."""
    manager = "managers.tokenizer_manager:TokenizerManager"
    _apply([
        Hook(f"{manager}._validate_one_request", BEFORE, "validation:check_fields"),
        Hook(f"{manager}._create_tokenized_object", AFTER, "validation:check_tokenized"),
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
