"""The public API. It only takes notes: `declaration.py` checks them when a file is loaded."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

Function = Callable[..., Any]
Count = float | Callable[..., float] | None
Timing = Literal["graph", "eager", "host"]
Line = tuple[str, int]  # a file's path, and a line in it
_F = TypeVar("_F", bound=Function)


@dataclass(frozen=True)
class ParamNote:
    default: Any
    low: int | None = None
    high: int | None = None
    choices: Sequence[Any] | None = None
    cpu_default: Any = None
    help: str = ""


@dataclass(frozen=True)
class VariantNote:
    function: Function
    line: Line
    is_reference: bool
    name: str | None
    timing: str
    gpu_only: bool
    traffic_bytes: Count


@dataclass(frozen=True)
class ExperimentNote:
    inputs: Function
    line: Line
    flops: Count
    traffic_bytes: Count
    tolerance_factor: float
    variants: list[VariantNote] = field(default_factory=list)


notes: list[ExperimentNote] = []


def _callers_line() -> Line:
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


class _Experiment:
    """What `perfcore.experiment` returns. Both methods return the function unchanged."""

    def __init__(self, note: ExperimentNote) -> None:
        self._note = note

    def _add(self, function: Function | None, *options: Any) -> Any:
        def add(function: _F) -> _F:
            self._note.variants.append(VariantNote(function, *options))
            return function

        return add if function is None else add(function)

    def reference(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        timing: Timing = "graph",
        traffic_bytes: Count = None,
    ) -> Any:
        """Mark the plain torch function that defines the right result. It is also a variant."""
        return self._add(function, _callers_line(), True, name, timing, False, traffic_bytes)

    def variant(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        timing: Timing = "graph",
        traffic_bytes: Count = None,
        gpu_only: bool = False,
    ) -> Any:
        """Add another way to compute the reference's result from the same inputs.

        `timing` is "eager" for code that a CUDA graph cannot capture, and "host" for code whose
        work on the CPU counts too.
        """
        return self._add(function, _callers_line(), False, name, timing, gpu_only, traffic_bytes)


@overload
def experiment(inputs: Function, /) -> _Experiment: ...
@overload
def experiment(
    *, flops: Count = None, traffic_bytes: Count = None, tolerance_factor: float = 1.0
) -> Callable[[Function], _Experiment]: ...
def experiment(
    inputs: Function | None = None,
    /,
    *,
    flops: Count = None,
    traffic_bytes: Count = None,
    tolerance_factor: float = 1.0,
) -> Any:
    """Make an experiment of a function that builds its inputs.

    The function's name and docstring become the experiment's, and its arguments the controls.
    `flops` and `traffic_bytes` replace the counted figures: each is a number, or a function of
    any of those arguments. `tolerance_factor` multiplies the error that the check allows.
    """
    line = _callers_line()

    def declare(inputs: Function) -> _Experiment:
        notes.append(ExperimentNote(inputs, line, flops, traffic_bytes, tolerance_factor))
        return _Experiment(notes[-1])

    return declare if inputs is None else declare(inputs)


def param(
    default: Any,
    *,
    low: int | None = None,
    high: int | None = None,
    choices: Sequence[Any] | None = None,
    cpu_default: Any = None,
    help: str = "",
) -> Any:
    """An argument's default, with limits or choices, a smaller default for CPUs, or help."""
    return ParamNote(default, low, high, choices, cpu_default, help)
