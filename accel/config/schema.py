"""Reads declarations of options, for validation, flags and help.

A group of options is a `TypedDict` or a dataclass, and its docstring is its heading in `--help`.
An option is a field: its annotation has the type and the limits, and its docstring is its help.
"""

import functools
import inspect
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import core_schema
from typing_extensions import TypedDict, get_original_bases, is_typeddict

from accel.errors import AccelError

T = TypeVar("T")
NONE = "none"
CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
# Metadata for `Annotated`: what the help shows in place of the value.
FOLDER, FILE = (Field(json_schema_extra={"metavar": name}) for name in ("DIR", "FILE"))
Location = str | os.PathLike[str]

_TYPES = {"integer": int, "number": float, "boolean": bool}
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_LIMITS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


@with_config(CONFIG)
class Options(TypedDict, total=False):
    """An option that is absent or None has not been chosen."""


class Choice:
    """Metadata for `Annotated`: one of some names, or else the folder or hub id of a `location`."""

    def __init__(self, *names: Collection[Any], location: str | None = None) -> None:
        self._names, self._location = names, location

    def __str__(self) -> str:
        listed = ", ".join(str(name) for names in self._names for name in names)
        return listed + (f", or {self._location}'s folder or hub id" if self._location else "")

    def _check(self, value: Any, info: core_schema.ValidationInfo) -> Any:
        if self._location and isinstance(value, os.PathLike):
            return os.path.abspath(os.path.expanduser(value))
        if value is None or any(value in names for names in self._names):
            return value
        if self._location and ("/" in value or os.path.exists(value)):
            return value
        if isinstance(value, int):
            numbers = " or ".join(str(self).rsplit(", ", 1))
            raise AccelError(f"{info.field_name} must be {numbers}, not {value}")
        raise AccelError(f"unknown {info.field_name} {value!r}; choose from {self}")

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"choices": str(self)}


class Option(NamedTuple):
    """`expected` says which values it takes, as in "a whole number at least 1"."""

    name: str
    type: type
    default: Any
    help: str
    heading: str
    metavar: str | None
    expected: str


@functools.cache
def options_of(group: Any) -> dict[str, Option]:
    """A group's options by name, with the inherited ones first."""
    found: dict[str, Option] = {}
    bases = [base for base in get_original_bases(group) if base not in (Options, object)]
    for base in bases:
        found |= options_of(base)
    if group.__annotations__.keys() <= found.keys():
        return found
    for name, schema in _adapter(group).json_schema()["properties"].items():
        if name in found:
            continue
        typed = schema.get("anyOf", [schema])[0]
        kind = _TYPES.get(typed.get("type"), str)
        limits = [f"{words} {typed[key]}" for key, words in _LIMITS.items() if key in typed]
        text = " ".join(schema["description"].split())
        noun = "a path" if "metavar" in schema else _NOUNS[kind]
        found[name] = Option(
            name,
            kind,
            schema.get("default"),
            text + (f" One of {schema['choices']}." if "choices" in schema else ""),
            group.__doc__.rstrip("."),
            schema.get("metavar"),
            f"{noun} {' and '.join(limits)}".replace(" at least", " of at least").strip(),
        )
    return found


def validate(group: type[T], values: Mapping[str, Any]) -> T:
    """Checks the values, and drops those that are None. An unknown name is a `TypeError`."""
    declared: Any = group
    if unknown := values.keys() - (options := options_of(declared)).keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: _as_plain(value) for name, value in values.items() if value is not None}
    try:
        return cast(T, _adapter(declared).validate_python(given, strict=is_typeddict(group)))
    except ValidationError as failure:
        error = failure.errors()[0]
        if error["type"] == "value_error":
            raise AccelError(str(error["ctx"]["error"])) from None
        option = options[str(error["loc"][0])]
        message = f"{option.name} must be {option.expected}, not {given[option.name]!r}"
        raise AccelError(message) from None


def add_keywords(function: T, keywords: Iterable[tuple[str, Any, Any]]) -> T:
    """Replaces `**options` in a signature with keywords, each a name, annotation and default."""
    signature = inspect.signature(target := cast(Any, function))
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        for name, hint, default in keywords
    ]
    target.__signature__ = signature.replace(parameters=parameters)
    return function


def given_for(settings: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The given options that are fields of this dataclass."""
    return {f.name: options[f.name] for f in fields(settings) if options.get(f.name) is not None}


def overridden(settings: T, options: Mapping[str, Any]) -> T:
    return replace(settings, **given_for(settings, options))  # type: ignore[type-var]


def _as_plain(value: Any) -> Any:
    """Strict validation would refuse NumPy's integers."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


@functools.cache
def _adapter(group: Any) -> TypeAdapter[Any]:
    return TypeAdapter(group)
