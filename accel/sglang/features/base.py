"""How a feature declares what it needs of SGLang."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from accel.sglang.plan import Plan

Kind = Literal["BEFORE", "AFTER", "AROUND", "REPLACE"]
BEFORE: Kind = "BEFORE"
AFTER: Kind = "AFTER"
AROUND: Kind = "AROUND"
REPLACE: Kind = "REPLACE"
# SGLang's server arguments, by name.
Arguments = dict[str, Any]


class Hook(NamedTuple):
    """Both ends are paths, so that nothing is imported for a feature that is not used.

    Attributes:
        target: `module:name`, relative to `sglang.srt`.
        function: `module:name`, relative to `accel.sglang`. In `module:Class.method`, each process
            builds the class once, from the plan.
        bound: gives the function its first argument, from the plan.
    """

    target: str
    kind: Kind
    function: str
    bound: Callable[[Plan], Any] | None = None


@dataclass(frozen=True)
class Feature:
    """`name` is for messages.

    Attributes:
        arguments: runs in the launcher, on the plan and the user's server arguments. It returns
            those that the feature needs, or raises an `AccelError`.
    """

    name: str
    is_needed: Callable[[Plan], object]
    hooks: tuple[Hook, ...] = ()
    arguments: Callable[[Plan, Any], Arguments] = lambda plan, given: {}
