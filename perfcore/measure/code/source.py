"""The source of the functions that a call runs, from the objects that ran."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from textwrap import dedent
from types import CodeType, FrameType
from typing import Any, NamedTuple

from triton.runtime.jit import JITCallable

from perfcore.experiments.timed_code import PACKAGE, Excerpt, first_line, reached_from

_TIMED = (f"{PACKAGE}/workloads/", f"{PACKAGE}/kernels/")
# These check arguments and hand a launch to the driver, in the same way for every kernel.
_PLUMBING = ("/_launch.py", "/_nvrtc.py", "/_compiles.py")

parsed = lru_cache(maxsize=64)(ast.parse)


class Ran(NamedTuple):
    """What ran of the launchers in kernels/, also for the inputs."""

    results: dict[CodeType, list[Any]]
    lines: set[tuple[str, int]]


def text_of(path: str) -> str:
    """A plugin's is the snapshot that runs, and not the file."""
    return "".join(linecache.getlines(path))


def node_of(code: CodeType) -> Any:
    """The definition or lambda. None for a comprehension or a module."""
    for node in ast.walk(parsed(text_of(code.co_filename))):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and (
            (getattr(node, "name", "<lambda>"), first_line(node))
            == (code.co_name, code.co_firstlineno)
        ):
            return node
    return None


def lines_of(path: str, first: int, last: int) -> str:
    return dedent("".join(linecache.getlines(path)[first - 1 : last])).rstrip()


def _whole(file: str) -> Excerpt:
    return Excerpt(file, 1, (PACKAGE / file).read_text("utf-8").rstrip())


def _called_by(kernel: Any) -> Iterator[Any]:
    for node in ast.walk(kernel.parse()):
        value = None
        if isinstance(node, ast.Name):
            value = kernel.fn.__globals__.get(node.id)
        elif isinstance(node, ast.Attribute):
            module = kernel.fn.__globals__.get(ast.unparse(node.value))
            value = getattr(module, node.attr, None) if inspect.ismodule(module) else None
        if isinstance(value, JITCallable):
            yield value


class Sources:
    """Functions of the workloads and kernels, and of a user's `files`, in order of first call."""

    def __init__(self, files: Collection[str] = ()) -> None:
        self._files = files
        self._host: dict[CodeType, None] = {}
        self.ran = Ran({}, set())
        self._device: dict[CodeType | str, None] = {}

    def _is_timed(self, path: str) -> bool:
        return path in self._files or (path.startswith(_TIMED) and not path.endswith(_PLUMBING))

    @contextmanager
    def watching(self, *, shown: bool) -> Iterator[None]:
        def stepped(frame: FrameType, event: str, value: object) -> Any:
            self.ran.lines.add((frame.f_code.co_filename, frame.f_lineno))
            if event == "return":
                self.ran.results.setdefault(frame.f_code, []).append(value)
            return stepped

        def called(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if shown and self._is_timed(code.co_filename):
                self._host[code] = None
            return stepped if code.co_filename.startswith(_TIMED[1]) else None

        previous = sys.gettrace()
        sys.settrace(called)
        try:
            yield
        finally:
            sys.settrace(previous)

    def add_function(self, function: Callable[..., Any]) -> None:
        """Under its wrappers. It is shown even if the call fails before reaching it."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and self._is_timed(code.co_filename):
            self._host[code] = None

    def add_kernel(self, kernel: Any) -> None:
        """A Triton function with those that it calls, or the name of a .cu file."""
        if isinstance(kernel, str):
            self._device[kernel] = None
        elif (code := kernel.fn.__code__) not in self._device and self._is_timed(code.co_filename):
            self._device[code] = None
            for called in _called_by(kernel):
                self.add_kernel(called)

    def excerpts(self) -> list[Excerpt]:
        """Kernels first and headers last. A function inside another that is shown is left out."""
        found, spans = [], {}
        in_cuda = [f"kernels/{code}" for code in self._device if isinstance(code, str)]
        for code in (*self._device, *self._host):
            if isinstance(code, str):
                found.append(_whole(f"kernels/{code}"))
            elif node := node_of(code):
                spans[code.co_filename, first_line(node), node.end_lineno] = node
        for (path, first, last), node in spans.items():
            if sum(p == path and a <= first and last <= b for p, a, b in spans) == 1:
                name = Path(path).name if path in self._files else path[len(f"{PACKAGE}/") :]
                text = lines_of(path, first, last)
                if isinstance(node, ast.Lambda):
                    text = dedent(ast.get_source_segment(text_of(path), node) or text)
                found.append(Excerpt(name, first, text))
        return found + [_whole(file) for file in reached_from(in_cuda) if file not in in_cuda]
