"""Lets torch.compile take one of our operators whole."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def opaque(schema: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes a function one node of a traced graph, which chooses its back end when it runs.

    The function takes positional arguments, changes none of them, and returns new contiguous
    tensors, whose shapes `fake` gives. Outside a trace it is called directly: a custom operator's
    dispatch costs more than a small kernel, and imports dynamo.
    """

    def decorate(function: _Function) -> _Function:
        name = f"accel::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        operator.register_fake(fake)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*arguments)

        return cast(_Function, call)

    return decorate
