"""The child process that loads a user's file and counts its work. It times nothing."""

import math
import resource
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
import torch._dynamo  # slow to import, and needed by every dispatch mode: not the user's time

from perfcore.costmodel.steps.operations import Recording
from perfcore.errors import InputError, quoted
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.modules.autocast import without_a_gpu
from perfcore.modules.following import follow_model
from perfcore.modules.meta_device import standing_in_for
from perfcore.modules.setup import Setup
from perfcore.modules.tensors import as_arguments, tensors_in
from perfcore.plugins import loading, model_function
from perfcore.plugins.api import Count
from perfcore.plugins.costing import Costing, refused
from perfcore.plugins.declaration import Declared
from perfcore.plugins.faults import Printed, described, time_limit
from perfcore.plugins.outline import CountedCost, Outline
from perfcore.plugins.snapshot import PluginError, Snapshot
from perfcore.plugins.trace import Trace, follow
from perfcore.results.types import Params

Report = Callable[[str], None]

_REAL_BYTES = 2**31
_REFUSALS = (ValueError, AssertionError, RuntimeError, MemoryError)  # of a size; others are bugs


@without_a_gpu()
def outline(report: Report, snapshot: Snapshot, limit_s: float) -> tuple[list[Outline], str]:
    """The file's experiments, and the first thing that it printed."""
    loaded = loading.activate(snapshot, limit_s)
    if not loaded.experiments:
        raise PluginError(
            f"{snapshot.path.name} declares no experiment: put @perfcore.experiment above a "
            "function that builds the inputs, outside any `if __name__` block"
        )
    return [declared.outline for declared in loaded.experiments.values()], loaded.printed


@contextmanager
def _little_memory(size_bytes: int = _REAL_BYTES) -> Iterator[None]:
    """NumPy arrays are real even where tensors are not, and no size has been checked yet."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = getattr(psutil.Process().memory_info(), "data", 0) + size_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(wanted, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


class _Point:
    def __init__(
        self, snapshot: Snapshot, declared: Declared, params: Params, device: Device
    ) -> None:
        self._snapshot, self._declared, self._device = snapshot, declared, device
        self._keywords = partial(
            declared.keywords, params=params, device=torch.device(device.address)
        )

    def inputs(self) -> tuple[Any, ...]:
        """As meta tensors. A function that looks at its data gets a second try, on the CPU."""
        build = self._declared.note.inputs
        try:
            with standing_in_for(self._device):
                built = build(**self._keywords(build))
        except (RuntimeError, TypeError):
            with standing_in_for(self._device, "cpu"):
                built = build(**self._keywords(build))
        return as_arguments(_on_meta(built))

    def stated(self, what: str, count: Count, least: int) -> float | None:
        value = count(**self._keywords(count)) if callable(count) else count
        if count is not None and not (isinstance(value, int | float) and least <= value < math.inf):
            where = self._declared.outline.place
            raise PluginError(f"{where}: {what} must be a number from {least}, got {quoted(value)}")
        return value

    def trace(self, variant: str, inputs: tuple[Any, ...]) -> Trace:
        function = self._declared.variants[variant].function
        call = partial(function, *inputs, **self._keywords(function, all_kinds=False))
        return follow(call, self._device, partial(described, self._snapshot))

    def costs(self, report: Report, fatal: Collection[str]) -> dict[str, CountedCost]:
        declared, note, costs = self._declared, self._declared.note, {}
        try:
            with redirect_stdout(Printed(self._snapshot)):
                inputs = self.inputs()
        except _REFUSALS as error:
            reason = f"its inputs cannot be built: {described(self._snapshot, error)}"
            return dict.fromkeys(declared.variants, refused(reason))
        if not tensors_in(inputs):
            where, name = declared.outline.place, note.inputs.__name__
            raise PluginError(f"{where}: {name} must return the inputs, and returns no tensor")
        costing = None
        for name, variant in declared.variants.items():
            report(name)
            with redirect_stdout(printed := Printed(self._snapshot)):
                if variant.gpu_only or name in fatal:
                    cause = "it is gpu_only" if variant.gpu_only else "it crashes without data"
                    trace = Trace(blind=cause)
                else:
                    trace = self.trace(name, inputs)
            costing = costing or Costing(
                tensors_in(inputs), trace, self.stated("flops", note.flops, 0)
            )
            given = note.traffic_bytes if variant.traffic_bytes is None else variant.traffic_bytes
            cost = costing.cost(trace, self.stated("traffic_bytes", given, 1))
            needs = "gpu" if variant.gpu_only else cost.needs
            costs[name] = replace(cost, needs=needs, printed=printed.first)
        return costs


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return value.to("meta")
    if isinstance(value, dict):
        return {key: _on_meta(item) for key, item in value.items()}
    return type(value)(map(_on_meta, value)) if type(value) in (list, tuple) else value


@without_a_gpu()
def count(
    report: Report,
    snapshot: Snapshot,
    name: str,
    params: Params,
    device: Device,
    fatal: Collection[str],
    limit_s: float,
) -> dict[str, CountedCost]:
    """Each variant's cost. Those in `fatal` have killed this process before."""
    at = " ".join(f"{key}={value}" for key, value in params.items())
    try:
        point = _Point(snapshot, loading.activate(snapshot).experiments[name], params, device)
        with (
            time_limit(snapshot, limit_s, f"counting {name} {at}".strip()),
            _little_memory(),
            warnings.catch_warnings(action="ignore"),
        ):
            return point.costs(report, fatal)
    except (Exception, SystemExit) as error:
        raise PluginError(described(snapshot, error)) from None


@without_a_gpu()
def model_outline(
    report: Report, snapshot: Snapshot, name: str, limit_s: float
) -> tuple[list[Outline], str]:
    function = model_function.find(snapshot, name, limit_s)
    return [function.outline], loading.activate(snapshot).printed


@without_a_gpu()
def follow_step(
    report: Report, snapshot: Snapshot, name: str, params: Params, setup: Setup, limit_s: float
) -> Recording:
    function = model_function.find(snapshot, name, limit_s)
    try:
        with (
            time_limit(snapshot, limit_s, f"following {name}"),
            _little_memory(max(_REAL_BYTES, host.available_bytes() // 2)),  # it may load weights
            redirect_stdout(Printed(snapshot)),
        ):
            return follow_model(partial(function, params, setup, torch.device("cuda")), setup)
    except PluginError:
        raise
    except InputError as error:
        raise PluginError(f"{function.outline.place}: {error}") from None
    except (Exception, SystemExit) as error:
        raise PluginError(described(snapshot, error, function.outline.place)) from None
