"""Telling a caller that a launch has to wait for a compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import triton

_listeners: list[Callable[[str], None]] = []


def announce(kernel: str) -> None:
    for listener in _listeners:
        listener(kernel)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Call `listener` with a kernel's name just before it is compiled, or read from disk."""
    hooks = triton.knobs.runtime
    previous = hooks.jit_cache_hook
    hooks.jit_cache_hook = lambda fn, **_: announce(fn.name.strip("_").replace("_", " "))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        hooks.jit_cache_hook = previous
