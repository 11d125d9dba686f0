"""How a feature declares what it needs of SGLang."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from accel.sglang.plan import Plan

PACKAGE = "accel.sglang"
Kind = Literal["BEFORE", "AFTER", "AROUND", "REPLACE", "STEP"]
BEFORE: Kind = "BEFORE"
AFTER: Kind = "AFTER"
AROUND: Kind = "AROUND"
REPLACE: Kind = "REPLACE"
# Around a step of SGLang's resolution of its arguments: `function(server_args, previous)`.
STEP: Kind = "STEP"
# SGLang's server arguments, by name.
Arguments = dict[str, Any]


class Hook(NamedTuple):
    """Both ends are paths, so that nothing is imported for a feature that is not used.

    Attributes:
        target: `module:name`, relative to `sglang.srt`.
        function: `module:name`, relative to `accel.sglang`. In `module:Class.method`, each process
            builds the class once, from the plan.
        bound: gives the function its first argument, from the plan.
        in_launcher: whether the launcher needs it too. There it outlasts the launch.
    """

    target: str
    kind: Kind
    function: str
    bound: Callable[[Plan], Any] | None = None
    in_launcher: bool = False


@dataclass(frozen=True, eq=False)
class Feature:
    """`name` is for messages.

    Attributes:
        arguments: runs in the launcher, on the plan and the user's server arguments. It returns
            those that the feature needs, or raises an `AccelError`.
        setup: paths of functions that register names with SGLang. Every process calls each once.
        at_load: whether its hooks are applied as the plugin loads, even if nobody asks for it.
        if_dropped: what the user loses, for a feature that a server can do without. It is dropped
            with this warning if it does not fit the installed SGLang. Any other is refused.
        fallback: the server arguments that it needs once it is dropped.
    """

    name: str
    is_needed: Callable[[Plan], object]
    hooks: tuple[Hook, ...] = ()
    arguments: Callable[[Plan, Any], Arguments] = lambda plan, given: {}
    setup: tuple[str, ...] = ()
    at_load: bool = False
    if_dropped: str = ""
    fallback: Arguments = field(default_factory=dict)


def located(function: str) -> tuple[str, str]:
    """The full name of the module, and the name in it, for the path of one of our functions."""
    module, _, name = function.partition(":")
    return importlib.util.resolve_name(f".{module}", PACKAGE), name
