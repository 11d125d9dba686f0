"""Triton's interpreter, which runs the launches."""

import dataclasses
import functools


@functools.cache
def hurry():
    """Halves its time: it need not prepare unused assertions, nor patch Triton in each call."""
    from triton.runtime import interpreter

    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched = set()

    def call_and_patch_once(function, *given, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*given, **named)
        patched.add(function.fn.__module__)
        return call(function, *given, **named)

    interpreter.InterpretedFunction.__call__ = call_and_patch_once
