"""A lazy registry of methods by name."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Imports a method's "module:class" on first use, so that listing the names needs no torch."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths

    def __getitem__(self, name: str) -> T:
        return cast(T, pkgutil.resolve_name(self.paths[name]))

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
