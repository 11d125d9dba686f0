"""Compares a feature's needs with the source of a release.

`tested.json` has the tested release's signatures. `scripts/compare-sglang --record` writes it.
A name that is not in it yet only has to exist.
"""

import ast
import functools
import json
from collections.abc import Iterable
from pathlib import Path

from accel.sglang.features.base import Feature
from accel.sglang.releases.needs import Need, needs_of
from accel.sglang.releases.source import Definition, Function, Source, dotted

RECORD = Path(__file__).with_name("tested.json")
# Other decorators may change what a function takes.
_PLAIN_DECORATORS = {"staticmethod", "classmethod"}


@functools.cache
def recorded() -> dict[str, str]:
    return dict(json.loads(RECORD.read_text()))


def record_of(features: Iterable[Feature], source: Source) -> dict[str, str]:
    """Each needed name that the source defines, with its signature if SGLang calls us by it."""
    record: dict[str, str] = {}
    for need in (need for feature in features for need in needs_of(feature)):
        if (found := source.find(need.path)) and found.node:
            signature = _signature(found.node) if need.is_received else ""
            record[need.path] = record.get(need.path) or signature
    return dict(sorted(record.items()))


def problems_of(feature: Feature, source: Source) -> list[str]:
    """One line for each name that is missing, or has changed in a way that matters to us."""
    problems = {
        need.path: problem for need in needs_of(feature) if (problem := _problem(need, source))
    }
    # A missing class stands for its members.
    return [
        f"{path.removeprefix('sglang.srt.').rstrip(':')} {problem}"
        for path, problem in problems.items()
        if path.rpartition(".")[0] not in problems
    ]


def _problem(need: Need, source: Source) -> str | None:
    tested = recorded().get(need.path)
    if need.is_optional and tested is None:
        return None
    found = source.find(need.path)
    if found is None or (found.node is None and tested is not None and need.is_received):
        return "is missing"
    if found.node is None:
        # An enum's base class is from elsewhere, and has none of its members.
        return (
            "is missing" if tested is not None and need.path.rpartition(".")[2].isupper() else None
        )
    if need.call:
        return _call_problem(need.call, need.path, found, source)
    if need.is_received and tested and (signature := _signature(found.node)) not in (tested, ""):
        return None if _still_fits(need, tested, signature) else f"was {tested}, and is {signature}"
    return None


def _signature(node: ast.AST) -> str:
    """The parameters' names, such as `(self, a, *, b)`."""
    if not isinstance(node, Function):
        return ""
    given = node.args
    star = [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    names = [*_positional(node), *star, *(arg.arg for arg in given.kwonlyargs)]
    names += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return "async " * isinstance(node, ast.AsyncFunctionDef) + f"({', '.join(names)})"


def _positional(function: Function) -> list[str]:
    return [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]


def _still_fits(need: Need, tested: str, signature: str) -> bool:
    """Whether what our function reads is in its old place, and it passes on whatever is new."""
    ours = need.receiver
    if not ours or tested.startswith("async") != signature.startswith("async"):
        return False
    (old_ordered, old), (new_ordered, new) = _parameters(tested), _parameters(signature)
    named = max(0, len(_positional(ours)) - need.leading)
    read = {*old_ordered[:named], *_positional(ours), *(a.arg for a in ours.args.kwonlyargs)}
    if _reads_the_rest(ours):
        named, read = len(old_ordered), old
    if old_ordered[:named] != new_ordered[:named] or (read & old) - new:
        return False
    takes_ordered = ours.args.vararg or set(new_ordered) <= old
    return new <= old or bool(takes_ordered and ours.args.kwarg)


def _parameters(signature: str) -> tuple[list[str], set[str]]:
    """Those that may be given by position, and all."""
    names = signature.partition("(")[2].rstrip(")")
    ordered = names.partition("*")[0].replace(",", " ").split()
    return ordered, {name for name in names.split(", ") if name.isidentifier()}


def _reads_the_rest(function: Function) -> bool:
    """Whether it does more with its `*args` and `**kwargs` than pass them on."""
    rest = {arg.arg for arg in (function.args.vararg, function.args.kwarg) if arg}
    nodes = list(ast.walk(function))
    passed = [
        node.value
        for node in nodes
        if isinstance(node, ast.Starred) or (isinstance(node, ast.keyword) and node.arg is None)
    ]
    return any(isinstance(n, ast.Name) and n.id in rest and n not in passed for n in nodes)


def _call_problem(call: ast.Call, path: str, found: Definition, source: Source) -> str | None:
    keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
    node, is_bound = found.node, False
    if isinstance(node, ast.ClassDef):
        constructor = source.find(f"{path}.__init__")
        if not constructor or not isinstance(constructor.node, Function):
            # A dataclass takes its fields.
            unknown = [name for name in sorted(keywords) if not source.find(f"{path}.{name}")]
            return f"has no field {unknown[0]}" if unknown else None
        node, is_bound = constructor.node, True
    if not isinstance(node, Function):
        return None
    if not (decorators := {dotted(d) for d in node.decorator_list}) <= _PLAIN_DECORATORS:
        return None
    given, names = node.args, _positional(node)
    count = len(call.args) + (is_bound or "classmethod" in decorators)
    if not given.kwarg and (extra := keywords - {*names, *(a.arg for a in given.kwonlyargs)}):
        return f"takes no {min(extra)}"
    if len(keywords) < len(call.keywords) or any(isinstance(a, ast.Starred) for a in call.args):
        return None
    if count > len(names) and not given.vararg:
        return f"takes fewer arguments: {_signature(node)}"
    required = names[count : len(names) - len(given.defaults)]
    required += [a.arg for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not d]
    absent = [name for name in required if name not in keywords]
    return f"needs {absent[0]}" if absent else None
