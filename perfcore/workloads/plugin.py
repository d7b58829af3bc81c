"""A user's variant, checked against their reference."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from perfcore import units
from perfcore.analysis.rows import LONGEST_CALL_S
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.modules.tensors import as_arguments, tensors_in
from perfcore.plugins import loading
from perfcore.plugins.faults import described, time_limit
from perfcore.plugins.outline import CountedCost
from perfcore.plugins.snapshot import PluginError, place
from perfcore.workloads import comparing
from perfcore.workloads.base import (
    Call,
    Comparison,
    Tensors,
    UnsupportedError,
    Workload,
    WrongResultError,
)

FIRST_CALL_LIMIT_S = 240.0  # compiling and autotuning included; under the worker's own limit
_NOT_CAPTURED = 'so a CUDA graph cannot capture it; declare it with timing="eager"'

_compiled_at: list[object] = [None]  # the point that torch.compile's cache was last emptied for


class _Inputs(tuple[torch.Tensor, ...]):
    """The tensors, for the timer, with the arguments that hold them."""

    arguments: tuple[Any, ...]


class UsersCode(Workload):
    def __init__(self, name: registry.PluginName, case: Case) -> None:
        super().__init__(case)
        experiment, self._snapshot = registry.find(name), name.plugin.snapshot
        self._declared = loading.activate(self._snapshot).experiments[name]
        cost = experiment.cost(case)
        assert isinstance(cost, CountedCost)
        self.dtype_name = cost.precision
        self.tolerance_factor = self._declared.note.tolerance_factor
        self._captured = case.device.is_gpu and experiment.variant(case.variant).timing == "graph"
        self._before: tuple[Any, ...] | None = None  # a copy of the first inputs, until the check
        self._first_call_s: float | None = None
        self._details: dict[str, Any] = {}
        point = (registry.revision(name), str(name), case.params)
        if "torch._dynamo" in sys.modules and _compiled_at != [point]:
            torch.compiler.reset()  # past its recompile limit dynamo would quietly run eagerly
        _compiled_at[:] = [point]

    @contextmanager
    def _located(self, doing: str) -> Iterator[None]:
        try:
            with time_limit(self._snapshot, FIRST_CALL_LIMIT_S, doing):
                yield
        except (Exception, SystemExit) as error:
            raise self._fault(error) from None

    def _fault(self, error: BaseException) -> BaseException:
        if isinstance(error, torch.OutOfMemoryError):
            return error
        text = described(self._snapshot, error)
        with suppress(RuntimeError):
            if self._captured and torch.cuda.is_current_stream_capturing():
                text += f", {_NOT_CAPTURED}"
        return PluginError(text)

    def _function(self, variant: str, arguments: tuple[Any, ...]) -> Callable[[], Any]:
        function = self._declared.variants[variant].function
        keywords = self._declared.keywords(function, self.params, self.device, all_kinds=False)
        return lambda: function(*arguments, **keywords)

    def inputs(self) -> Tensors:
        build = self._declared.note.inputs
        with self._located("building the inputs"), self.device:
            built = build(**self._declared.keywords(build, self.params, self.device))
        inputs = _Inputs(tensors_in(built))
        inputs.arguments = as_arguments(built)
        if all(tensor.device != self.device for tensor in inputs):
            raise PluginError(
                f"{self._declared.outline.place}: the inputs are on {inputs[0].device}, and "
                f"{self.device} is being measured; leave the device out, or take a device argument"
            )
        if self._first_call_s is None:
            self._before = comparing.copied(inputs.arguments, widen=False)
        return inputs

    def bind(self, inputs: Tensors) -> Call:
        assert isinstance(inputs, _Inputs)
        function = self._function(self.variant, inputs.arguments)

        def first_call() -> Tensors:
            started_s = time.perf_counter()
            with self._located(f"running {self.variant}"):
                outputs = comparing.results(function())
            self._first_call_s = time.perf_counter() - started_s
            return outputs

        def call() -> Any:
            if self._first_call_s is None:
                return first_call()
            try:
                return function()
            except (Exception, SystemExit) as error:
                raise self._fault(error) from None

        return call

    def _expected(self, exact: bool) -> Tensors:
        """In higher precision, unless the reference cannot take it or its results are integers."""
        for widen in (False,) if exact else (True, False):
            self._details["reference"] = "higher precision" if widen else "same precision"
            try:
                with self._located("running the reference"):
                    arguments = comparing.copied(self._before, widen=widen)
                    result = self._function(self._declared.reference, arguments)()
                return comparing.results(result)
            except torch.OutOfMemoryError:
                raise UnsupportedError("it cannot be checked: the reference does not fit") from None
            except PluginError as error:
                failure = f"it cannot be checked, as the reference fails: {error}"
        raise PluginError(failure)

    def _second_call(self, inputs: _Inputs) -> None:
        """With compiling over, find what would stall the timer or break a capture."""
        limit_s = LONGEST_CALL_S[self.device.type]
        if not self._captured and (self._first_call_s or 0) < limit_s:
            return
        started_s = time.perf_counter()
        try:
            if self._captured:
                torch.cuda.set_sync_debug_mode("error")
            self.bind(inputs)()
        except PluginError as error:
            if "synchronizing" not in str(error):
                raise
            where = str(error).partition(": ")[0]
            raise PluginError(f"{where}: it waits for the GPU, {_NOT_CAPTURED}") from None
        finally:
            if self._captured:
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
        if (call_s := time.perf_counter() - started_s) > limit_s:
            took, limit = units.duration(call_s), units.duration(limit_s)
            raise UnsupportedError(f"one call took {took}, and the limit on this device is {limit}")

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        assert isinstance(inputs, _Inputs) and self._before is not None
        try:
            comparing.require_unchanged(inputs.arguments, self._before)
            exact = not all(tensor.is_floating_point() for tensor in output)
            comparisons = comparing.parts(output, self._expected(exact))
        except WrongResultError as error:
            where = place(*self._declared.variants[self.variant].line)
            raise WrongResultError(f"{where}: {error}") from None
        self._before = None
        self._second_call(inputs)
        return comparisons

    def details(self) -> dict[str, Any]:
        return self._details
