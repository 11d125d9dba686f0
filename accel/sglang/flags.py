"""Carries `--accel-*` flags and `Engine(accel_*=...)` keywords past SGLang's fixed fields."""

import argparse
from dataclasses import fields
from typing import Any

from accel.errors import AccelError
from accel.options import HELP, ServeOptions, flag_of

_WHOLE = ["sinks", "recent", "weight_bits", "shortlist", "kv_budget"]
_WHOLE += ["scan_bits", "scan_keys", "scan_from"]
_REAL = ["pool_gb", "keep", "learn_share", "learn_gb"]
_NUMBERS = dict.fromkeys(_WHOLE, int) | dict.fromkeys(_REAL, float)
_NAMES = [field.name for field in fields(ServeOptions)]

# Engine builds its ServerArgs after it has shown us the keywords, and resolves them next.
_from_engine: dict[str, Any] = {}


def add_to_parser(result: None, parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("accel")
    for name in _NAMES:
        group.add_argument(flag_of(name), type=_NUMBERS.get(name, str), help=HELP[name])


def keep_parsed(server_args: Any, cls: type, parsed: argparse.Namespace) -> None:
    server_args._accel_flags = {name: getattr(parsed, f"accel_{name}", None) for name in _NAMES}


def take_keywords(keywords: dict[str, Any]) -> None:
    _from_engine.clear()
    if unknown := {k for k in keywords if k.startswith("accel_")} - {f"accel_{n}" for n in _NAMES}:
        raise AccelError(f"unknown keyword {min(unknown)}; accel_ goes with {', '.join(_NAMES)}")
    _from_engine.update({name: keywords.pop(f"accel_{name}", None) for name in _NAMES})


def came_from_command_line(server_args: Any) -> bool:
    return hasattr(server_args, "_accel_flags")


def options_of(server_args: Any) -> ServeOptions:
    given = dict(getattr(server_args, "_accel_flags", _from_engine))
    _from_engine.clear()
    return ServeOptions(**given)
