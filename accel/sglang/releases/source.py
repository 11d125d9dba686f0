"""Finds a package's definitions in its source, which is parsed and never run."""

import ast
import functools
import importlib.util
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from accel.errors import AccelError

Function = ast.FunctionDef | ast.AsyncFunctionDef
# A bound on chains of imports and base classes, which may be circular.
_MOST_STEPS = 20


class Definition(NamedTuple):
    """`node` is None where the source cannot tell, as for a member of a class from elsewhere."""

    module: str
    node: ast.AST | None


class Source:
    """`root` holds the package's folder. It may be the inside of a wheel."""

    def __init__(self, root: Path | zipfile.Path, package: str) -> None:
        self._root, self._package = root, package
        self.tree = functools.cache(self._parse)

    @classmethod
    def installed(cls, package: str) -> "Source":
        spec = importlib.util.find_spec(package)
        if spec is None or not spec.submodule_search_locations:
            raise AccelError(f"{package} is not installed here")
        return cls(Path(spec.submodule_search_locations[0]).parent, package)

    def find(self, path: str, steps: int = 0) -> Definition | None:
        """`path` is `module:name`, where the name is dotted or empty. None if it is missing."""
        module, _, names = path.partition(":")
        if module.partition(".")[0] != self._package or steps > _MOST_STEPS:
            return Definition(module, None)
        found = Definition(module, tree) if (tree := self.tree(module)) else None
        for name in filter(None, names.split(".")):
            found = found and self._member(found, name, steps + 1)
        return found

    def bases(self, owner: Definition, steps: int = 0) -> Iterator[Definition]:
        assert isinstance(owner.node, ast.ClassDef)
        for base in owner.node.bases:
            name = dotted(base.value if isinstance(base, ast.Subscript) else base)
            if name not in ("ABC", "abc.ABC", "object"):
                found = name and self.find(f"{owner.module}:{name}", steps)
                yield found or Definition(owner.module, None)

    def imported_by(self, module: str, node: ast.AST) -> Iterator[tuple[str, str]]:
        """The names that a statement of `module` imports, each with its path."""
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, f"{alias.name}:") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_package = (self._root / module.replace(".", "/") / "__init__.py").is_file()
            parent = module if is_package else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            yield from ((a.asname or a.name, f"{origin}:{a.name}") for a in node.names)

    def _parse(self, module: str) -> ast.Module | None:
        stem = module.replace(".", "/")
        for file in (self._root / f"{stem}/__init__.py", self._root / f"{stem}.py"):
            if file.is_file():
                with warnings.catch_warnings(action="ignore"):
                    return ast.parse(file.read_bytes(), f"{stem}.py")
        return ast.Module([], []) if (self._root / f"{stem}/").exists() else None

    def _member(self, owner: Definition, name: str, steps: int) -> Definition | None:
        module, node = owner
        unknown = Definition(module, None)
        if not isinstance(node, ast.Module | ast.ClassDef):
            return unknown
        statements = list(unnested(node.body))
        # The last definition wins, as after overloads.
        for statement in reversed(statements):
            if name in _names_bound(statement):
                return Definition(module, statement)
        if isinstance(node, ast.ClassDef):
            inherited = (self._member(base, name, steps + 1) for base in self.bases(owner, steps))
            found = [member for member in inherited if member]
            is_generated = name.startswith("__") or None
            return min(found, key=lambda d: d.node is None, default=is_generated and unknown)
        for statement in statements:
            for bound, path in self.imported_by(module, statement):
                is_own_submodule = path == f"{module}:{name}"
                if bound == name and not is_own_submodule:
                    return self.find(path, steps)
                if bound == "*" and (starred := self.find(path[:-1] + name, steps)):
                    return starred
        is_dynamic = any("__getattr__" in _names_bound(statement) for statement in statements)
        return self.find(f"{module}.{name}:") or (unknown if is_dynamic else None)


def unnested(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """A block's statements, with those of its conditions and `try`s."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from unnested(ast.iter_child_nodes(node))
        else:
            yield node


def dotted(node: ast.AST) -> str | None:
    """The text of an expression such as `a.b.c`."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _names_bound(node: ast.AST) -> set[str]:
    if isinstance(node, Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (part for target in targets for part in ast.walk(target))
        return {n.id for n in names if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return set()
