"""Checks each feature against the installed SGLang, and applies its hooks."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Iterable
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from accel.errors import AccelError, first_line, warn
from accel.sglang import TESTED_VERSION, features, versions
from accel.sglang.features.base import STEP, Arguments, Feature, Hook, located
from accel.sglang.plan import Plan
from accel.sglang.releases.compare import problems_of
from accel.sglang.releases.source import Source

# The classes whose methods are hooks, each with its one instance in this process.
_instances: dict[type, Any] = {}
# The hooks that this process has, and the setup functions that it has called.
_done: set[Hook | str] = set()


def add_flags() -> None:
    """Runs whether or not the plugin is asked for, so it reads SGLang's source only to explain."""
    for feature in features.FEATURES:
        if not feature.at_load:
            continue
        if not _import_problems(feature):
            _apply(feature, None)
        elif not feature.if_dropped:
            raise _refusal({feature: problems(feature)})


def check(plan: Plan) -> Arguments:
    """For the launcher. Returns the server arguments that make up for dropped features."""
    fitting, dropped = _sorted_out(features.needed_by(plan))
    if versions.is_untested():
        version = versions.installed_version()
        warn(f"the plugin is tested on SGLang {TESTED_VERSION}, and is being tried on {version}")
    fallback: Arguments = {}
    for feature, found in dropped.items():
        warn(f"{_misfit({feature: found})}; {feature.if_dropped}")
        fallback |= feature.fallback
    for feature in fitting:
        _set_up(feature)
        _apply(feature, plan, is_launcher=True)
    return fallback


def install(plan: Plan) -> None:
    """For the other processes, which drop the same features as the launcher."""
    for feature in _sorted_out(features.needed_by(plan))[0]:
        _set_up(feature)
        _apply(feature, plan)


def problems(feature: Feature) -> list[str]:
    """Why the feature does not fit the installed SGLang. The tested one's source is known to."""
    in_source = problems_of(feature, _source()) if versions.is_untested() else []
    return in_source or _import_problems(feature)


@functools.cache
def _source() -> Source:
    return Source.installed("sglang")


def _import_problems(feature: Feature) -> list[str]:
    targets = [f"sglang.srt.{hook.target}" for hook in feature.hooks]
    functions = [*(hook.function for hook in feature.hooks), *feature.setup]
    for path in (*targets, *(located(function)[0] for function in functions)):
        try:
            pkgutil.resolve_name(path if ":" in path else f"{path}:")
        except Exception as error:  # an import can raise anything
            return [f"{path.removeprefix('sglang.srt.')} cannot be loaded: {first_line(error)}"]
    return []


def _sorted_out(needed: Iterable[Feature]) -> tuple[list[Feature], dict[Feature, list[str]]]:
    """Those that fit, and those to drop with their problems. Raises if another does not fit."""
    found = {feature: problems(feature) for feature in needed}
    misfits = {feature: lines for feature, lines in found.items() if lines}
    if refused := {f: lines for f, lines in misfits.items() if not f.if_dropped}:
        raise _refusal(refused)
    return [feature for feature in found if feature not in misfits], misfits


def _refusal(misfits: dict[Feature, list[str]]) -> AccelError:
    advice = f"; accel is tested on SGLang {TESTED_VERSION}" if versions.is_untested() else ""
    return AccelError(_misfit(misfits) + advice)


def _misfit(misfits: dict[Feature, list[str]]) -> str:
    parts = (
        f"{feature.name} ({first}{f', and {len(more)} more' if more else ''})"
        for feature, (first, *more) in misfits.items()
    )
    return f"SGLang {versions.installed_version()} does not fit {', nor '.join(parts)}"


def _set_up(feature: Feature) -> None:
    for path in feature.setup:
        if path not in _done:
            try:
                _load(path, None)()
            except Exception as error:
                raise _refusal({feature: [f"{path} failed: {first_line(error)}"]}) from error
            _done.add(path)


def _apply(feature: Feature, plan: Plan | None, is_launcher: bool = False) -> None:
    for hook in feature.hooks:
        if hook in _done or (is_launcher and not hook.in_launcher):
            continue
        try:
            _patch(hook, plan)
        except Exception as error:
            problem = f"cannot hook {hook.target}: {first_line(error)}"
            raise _refusal({feature: [problem]}) from error
        _done.add(hook)


def _patch(hook: Hook, plan: Plan | None) -> None:
    function = _load(hook.function, plan)
    if hook.bound and plan:
        function = functools.partial(function, hook.bound(plan))
    if hook.kind == STEP:
        register_resolution_hook(hook.target.partition(":")[2])(function)
    else:
        # `apply_hooks` only logs a failure, and skips a target that another plugin has hooked.
        target = "sglang.srt." + hook.target.replace(":", ".")
        HookRegistry._apply_target(target, [(HookType[hook.kind], function, None)])


def _load(path: str, plan: Plan | None) -> Any:
    module, name = located(path)
    owner, _, method = name.partition(".")
    function = getattr(importlib.import_module(module), owner)
    if not method:
        return function
    if function not in _instances:
        _instances[function] = function(plan)
    return operator.attrgetter(method)(_instances[function])
