"""What a feature needs of SGLang, read from its hooks and from the source of our modules."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from accel.sglang.features.base import AFTER, AROUND, PACKAGE, STEP, Feature, Hook, located
from accel.sglang.releases.source import Definition, Function, Source, dotted, unnested

_OURS = Source.installed("accel")


class Need(NamedTuple):
    """A name of SGLang's, as `module:name`.

    Attributes:
        is_received: whether SGLang's calls of it reach a hook or an overriding method of ours.
        receiver: that function, if the source shows it.
        leading: how many of the receiver's first parameters are not the call's.
        is_optional: a method of ours overrides it only if the tested release has it.
        call: a call that we make of it.
    """

    path: str
    is_received: bool = False
    receiver: Function | None = None
    leading: int = 0
    is_optional: bool = False
    call: ast.Call | None = None


def needs_of(feature: Feature) -> list[Need]:
    needs = [_of_hook(hook) for hook in feature.hooks]
    pending = [located(path) for path in (*(h.function for h in feature.hooks), *feature.setup)]
    seen = set()
    while pending:
        if (entry := pending.pop()) not in seen:
            seen.add(entry)
            found, modules = _of_module(*entry)
            needs += found
            pending += [(module, "") for module in modules]
    return needs


def _of_hook(hook: Hook) -> Need:
    path = f"sglang.srt.{hook.target}"
    if hook.kind == STEP:
        return Need(path)
    module, name = located(hook.function)
    found = _OURS.find(f"{module}:{name}")
    receiver = found.node if found and isinstance(found.node, Function) else None
    leading = ("." in name) + bool(hook.bound) + (hook.kind in (AFTER, AROUND))
    return Need(path, True, receiver, leading)


@functools.cache
def _of_module(module: str, entry: str) -> tuple[list[Need], list[str]]:
    """Its needs, and the plugin's modules that it imports.

    An import inside a function keeps one feature's needs from the others. So it is followed only
    inside `entry`, the function or class that the feature names.
    """
    tree = _OURS.tree(module)
    assert tree, module
    parts = list(_always_run(tree.body))
    own = [node for node in parts if getattr(node, "name", None) == entry.partition(".")[0]]
    statements = [*parts, *(inner for node in own for inner in _walk(node))]
    imports = dict(pair for node in statements for pair in _OURS.imported_by(module, node))
    modules = [_module_of(path) for path in imports.values() if path.startswith(PACKAGE)]
    # The table of features names every module, and imports none.
    modules = [name for name in modules if not name.startswith(f"{PACKAGE}.features")]
    theirs = {name: path for name, path in imports.items() if path.startswith("sglang")}
    needs = [Need(path) for path in theirs.values()]
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for base in filter(None, (_path_of(base, theirs) for base in node.bases)):
                needs += _overrides(Definition(module, node), base)
        elif isinstance(node, ast.Call) and (path := _path_of(node.func, theirs)):
            needs.append(Need(path, call=node))
        elif isinstance(node, ast.Attribute) and (path := _path_of(node, theirs)):
            needs.append(Need(path))
    return needs, modules


def _always_run(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """A module's statements, but for those that may fail or that only a type checker reads."""
    for node in body:
        is_typing = isinstance(node, ast.If) and dotted(node.test) == "TYPE_CHECKING"
        if not is_typing and not isinstance(node, ast.Try):
            yield from unnested([node])


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.Try):
            yield child
            yield from _walk(child)


def _module_of(path: str) -> str:
    submodule = path.replace(":", ".").rstrip(".")
    return submodule if _OURS.tree(submodule) else path.partition(":")[0]


def _path_of(node: ast.AST, imports: dict[str, str]) -> str | None:
    first, dot, rest = (dotted(node) or "").partition(".")
    return (imports[first] + dot + rest).replace(":.", ":") if first in imports else None


def _overrides(owner: Definition, base: str) -> Iterator[Need]:
    """The methods of our class and of its mixins."""
    if isinstance(owner.node, ast.ClassDef):
        for node in owner.node.body:
            if isinstance(node, Function) and node.name != "__init__":
                yield Need(f"{base}.{node.name}", True, node, is_optional=True)
        for mixin in _OURS.bases(owner):
            yield from _overrides(mixin, base)
