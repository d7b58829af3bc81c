"""Spares Triton's interpreter two chores that take half of its time and change no result."""

import inspect
from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


@cache
def _builtin_names(namespace):
    return [name for name, _ in inspect.getmembers(namespace, tl.core.is_builtin)]


def _patch_builtin(namespace, *rest):
    """Triton's own searches the whole namespace again at every call of a device function."""
    for name in _builtin_names(namespace):
        if tl.core.is_builtin(member := getattr(namespace, name)):
            interpreter._patch_attr(namespace, name, member, *rest)


def install():
    interpreter._patch_builtin = _patch_builtin
    # Every integer sum is otherwise repeated in 64 bits, for an assertion that only `debug` makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
