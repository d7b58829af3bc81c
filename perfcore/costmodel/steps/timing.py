"""A step's time: its kernels on the GPU, behind the Python that launches them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import hypot
from typing import NamedTuple

from perfcore.costmodel.aten.call import stored_bytes
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import KernelCall
from perfcore.costmodel.predict import Prediction, predict
from perfcore.costmodel.steps.changes import on_device
from perfcore.costmodel.steps.operations import Operation
from perfcore.hardware.device import Device

# The host's costs, in launches of a bare operator from Python. They are fitted to how long an
# H200's host took to issue small steps, none of which the benchmark scores: 55 chains of one kind
# of layer, 14 recurrent networks and 10 steps of whole models.
_OPERATOR = 2.3
_FURTHER_KERNEL = 0.9
# On top: finding a library's plan, or allocating a norm's statistics.
_FAMILY = {"matmul": 0.9, "convolution": 3.8, "attention": 4.9, "norm": 3.3}
_RECURRENT_KERNEL = 1.7  # from cuDNN's own loop
_VIEW = 1.0  # with the Python that works out its shape
_MODULE = 0.2
_HOOK = 2.3
_CHECKPOINT = 33.0  # it saves or restores the random state and autocast's
_AUTOGRAD = 0.7  # for each operator of a backward pass: recording its node, and running it
_LISTED_TENSOR = 0.06  # in an optimizer's lists
_TRAINING = 236.0  # once a step: starting the backward pass, and the optimizer's own Python
_COMPILED = 4.0  # a launch from Inductor's generated Python, in place of an operator's
_HOST_SPREAD = 1.5  # hosts differ by this much
_SHARED_RANGE = 0.5
_EAGER_GAP_S = 1.1e-6  # between kernels that are queued one by one, over a CUDA graph's gap

_NOTHING = Prediction(0.0, 0.0, 0.0, 0.0, 0.0)


class Timed(NamedTuple):
    """One operation on a card."""

    operation: Operation
    kernels: tuple[KernelCall, ...]
    gpu: Prediction | None  # None where it has no formula, or the card lacks its dtype
    host_s: float

    @property
    def kernel_time_s(self) -> float:
        return self.gpu.kernel_time_s if self.gpu else 0.0


class StepTime(NamedTuple):
    time_s: float  # of one step among many
    low_s: float
    high_s: float
    kernel_time_s: float  # as a profiler sums it
    gpu_s: float  # with the gaps between kernels: the step's time if the host were never late
    host_s: float  # what Python takes to launch it all
    basis: str  # what most of the GPU's time rests on: a key of `card.BASES`

    @property
    def limit(self) -> str:
        return "host" if self.host_s > self.gpu_s else "gpu"


def kernels_of(operation: Operation, device: Device) -> tuple[KernelCall, ...]:
    """Without a formula, it is taken to move its tensors once."""
    if (work := operation.work) is None:
        moved = stored_bytes(operation.call.inputs()) + stored_bytes(operation.call.results or ())
        return (KernelCall(operation.name, 0, moved),)
    as_tf32 = operation.tf32 and work.on_tensor_cores and not device.lacks("tf32")
    unit = "tf32" if as_tf32 and work.unit == "fp32" else work.unit
    return tuple(work.kernel_calls(operation.name, unit))


def _launches(kernels: Iterable[KernelCall]) -> int:
    return sum(each.count for each in kernels)


def _host_launches(operation: Operation, kernels: int) -> float:
    family = operation.work.family if operation.work else ""
    own = _FAMILY.get(family, 0.0)
    if family == "compiled":
        return _COMPILED * kernels
    own += (_RECURRENT_KERNEL if family == "recurrent" else _FURTHER_KERNEL) * (kernels - 1)
    if operation.compiled:
        return _COMPILED + own
    listed = sum(len(each) for each in operation.call.arguments if isinstance(each, list))
    own += _VIEW * operation.views + _MODULE * operation.modules + _LISTED_TENSOR * listed
    own += _HOOK * operation.hooks + _CHECKPOINT * operation.checkpoints
    return _OPERATOR + own + _AUTOGRAD * (operation.phase == "backward")


def timed(operations: Iterable[Operation], card: Card) -> list[Timed]:
    priced = lru_cache(None)(lambda kernels: predict(kernels, card))  # layers repeat
    # A shipped calibration's host is not the user's, so all catalogued cards get the same one.
    launch_s = card.fit.constants["eager_launch_s"] if card.kind == "shipped" else card.python_s()
    found, is_training = [], False
    for operation in operations:
        kernels = kernels_of(on_device(operation, card.device), card.device)
        gpu = priced(kernels) if operation.work else None
        launches = _host_launches(operation, _launches(kernels))
        if operation.phase == "backward" and not is_training:
            launches, is_training = launches + _TRAINING, True
        found.append(Timed(operation, kernels, gpu, launch_s * launches))
    return found


def _steady_s(steps: Sequence[tuple[float, float, bool]]) -> float:
    """A kernel starts once it is launched and the one before has ended. The host runs ahead,
    from one step into the next too, until it has to wait for a value."""
    if not any(waits for _, _, waits in steps):
        return max(sum(step[0] for step in steps), sum(step[1] for step in steps))
    host_at_s, gpu_at_s, ends_s = 0.0, 0.0, []
    for _ in range(2):
        for host_s, gpu_s, waits in steps:
            host_at_s += host_s
            gpu_at_s = max(gpu_at_s, host_at_s) + gpu_s
            host_at_s = gpu_at_s if waits else host_at_s
        ends_s.append(gpu_at_s)
    return ends_s[1] - ends_s[0]


def _range_share(operations: Sequence[Timed]) -> float:
    """Of the sum of the operators' ranges. One operator's calls err together, different ones
    independently, and all of them share the errors in the card's own rates."""
    widths_s: dict[str, float] = defaultdict(float)
    for operation, _, gpu, _ in operations:
        widths_s[operation.name] += gpu.high_s - gpu.low_s if gpu else 0.0
    total_s = sum(widths_s.values())
    return max(hypot(*widths_s.values()) / total_s, _SHARED_RANGE) if total_s else 1.0


def step_time(operations: Sequence[Timed], *, graphed: bool = False) -> StepTime:
    host_share, gap_s = (0.0, 0.0) if graphed else (1.0, _EAGER_GAP_S)
    likely, low, high, share = [], [], [], _range_share(operations)
    resting_s: dict[str, float] = defaultdict(float)
    for operation, kernels, priced, python_s in operations:
        gpu, host_s, gaps_s = priced or _NOTHING, host_share * python_s, _launches(kernels) * gap_s
        gpu_s = gpu.time_s + gaps_s
        likely.append((host_s, gpu_s, operation.waits))
        low.append(
            (host_s / _HOST_SPREAD, gpu_s - share * (gpu.time_s - gpu.low_s), operation.waits)
        )
        high.append(
            (host_s * _HOST_SPREAD, gpu_s + share * (gpu.high_s - gpu.time_s), operation.waits)
        )
        resting_s[gpu.basis] += gpu.time_s
    return StepTime(
        _steady_s(likely),
        _steady_s(low),
        _steady_s(high),
        sum(each.kernel_time_s for each in operations),
        sum(gpu_s for _, gpu_s, _ in likely),
        sum(host_s for host_s, _, _ in likely),
        max(resting_s, key=resting_s.__getitem__, default=_NOTHING.basis),
    )
