"""Adds `--accel-*` flags and `Engine(accel_*=...)` keywords, which `ServerArgs` cannot hold."""

import argparse
import difflib
import os
import sys
from functools import partial
from typing import Any, NoReturn

from accel.config.schema import options_of
from accel.config.serve import ServeOptions, flag_of, serve_options
from accel.errors import AccelError
from accel.sglang import ASKED
from accel.utils.escapes import printable

PREFIX = "accel_"
# Holds Engine's keywords from `take_keywords` until its `ServerArgs` are resolved, right after.
_from_engine: dict[str, Any] = {}


def is_asked() -> bool:
    """Whether this process's command line turns the plugin on."""
    return ASKED in os.environ or any(word.startswith("--accel-") for word in sys.argv)


def add_to_parser(result: None, parser: Any) -> None:
    if is_asked():
        parser.error = partial(_refuse, parser)
    group = parser.add_argument_group("accel")
    for name, option in options_of(ServeOptions).items():
        text = option.help.replace("%", "%%")
        group.add_argument(flag_of(name), type=option.type, metavar=option.metavar, help=text)


def _refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    """One line, in place of the 500 of SGLang's usage."""
    if unknown := message.partition("unrecognized arguments: ")[2]:
        flag = unknown.split()[0].partition("=")[0]
        known = list(parser._option_string_actions)
        if not flag.startswith("--accel-"):
            known = [name.replace("--accel-", "--") for name in known]
        close = [name for name in difflib.get_close_matches(flag, known, 1) if name != flag]
        message += f"; did you mean {close[0]}?" if close else ""
    raise SystemExit(f"accel: error: {printable(message)}")


def keep_parsed(server_args: Any, cls: type, parsed: argparse.Namespace) -> None:
    names = options_of(ServeOptions)
    server_args._accel_flags = {name: getattr(parsed, PREFIX + name, None) for name in names}


def take_keywords(keywords: dict[str, Any]) -> None:
    _from_engine.clear()
    ours = [name.removeprefix(PREFIX) for name in keywords if name.startswith(PREFIX)]
    if unknown := set(ours) - (names := options_of(ServeOptions)).keys():
        raise AccelError(
            f"unknown keyword {PREFIX}{min(unknown)}; {PREFIX} goes with {', '.join(names)}"
        )
    _from_engine.update({name: keywords.pop(PREFIX + name) for name in ours})


def came_from_command_line(server_args: Any) -> bool:
    return hasattr(server_args, "_accel_flags")


def given_options(server_args: Any) -> ServeOptions:
    given = dict(getattr(server_args, "_accel_flags", _from_engine))
    _from_engine.clear()
    return serve_options(given)
