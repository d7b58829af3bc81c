"""Matmuls and convolutions that miss the tensor cores' fast paths."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from perfcore.costmodel.aten import products
from perfcore.costmodel.aten.call import Call, Work
from perfcore.costmodel.counts.matmul import round_up
from perfcore.costmodel.steps.changes import padded, with_tensors
from perfcore.costmodel.steps.operations import Operation
from perfcore.dtypes import DTYPE_BYTES
from perfcore.traces.findings.base import Evidence, Opportunity, combined, opportunity
from perfcore.traces.model import Trace, look_up, sum_by
from perfcore.traces.names import short_name
from perfcore.traces.prediction import Pricer
from perfcore.traces.roofline import experiment_of
from perfcore.traces.work import Groups, Trait

_ROW_BYTES = 16  # the widest load
_BLIND_SPEEDUP = 2
_BASIS = (
    "The time above the cost model's for the changed operator. "
    "Without shapes or a known card, half of the time."
)


def _gain_s(
    groups: Groups, number: int, pricer: Pricer | None, change: Callable[[Operation], Operation]
) -> float:
    group = groups.all[number]
    after_s = pricer and pricer.kernel_times_s([change(pricer.operations[number])]).get(number)
    return group.time_s - after_s * group.calls if after_s else group.time_s / _BLIND_SPEEDUP


def _as_tf32(operation: Operation) -> Operation:
    return operation._replace(tf32=True)


def _as_fp16(operation: Operation) -> Operation:
    return operation.calling(with_tensors(operation.call, lambda t: replace(t, dtype="fp16")))


def _by_kernel_name(trace: Trace, groups: Groups, trait: Trait) -> Iterator[Evidence]:
    """Kernels whose operator has no shapes, or that have no operator."""
    has_work = np.array([group.work is not None for group in groups.all], int)
    events = np.flatnonzero(
        (groups.gpu_traits & trait > 0) & (look_up(has_work, groups.of_gpu_event, 0) == 0)
    )
    gpu = trace.gpu.take(events)
    calls, times_ns = np.bincount(gpu.name), sum_by(gpu.name, gpu.duration_ns, 0)
    for name in np.flatnonzero(calls):
        time_s, kernel = int(times_ns[name]) / 1e9, short_name(trace.names[name])
        detail = "judged by the kernel's name"
        gain_s, its_events = time_s / _BLIND_SPEEDUP, events[gpu.name == name].tolist()
        yield Evidence(kernel, detail, int(calls[name]), time_s, gain_s, events=its_events)


def _misaligned_sizes(call: Call, work: Work, multiple: int) -> dict[str, str]:
    """The sizes that give an operand or the result rows of an awkward length, and their cure."""
    a, b = products.operands(call)
    if a.strides and b.strides:
        rows = {
            "m" if products.is_transposed(a) else "k",
            "k" if products.is_transposed(b) else "n",
        }
    else:
        rows = {"k"}
    sizes = [(name, work.params[name]) for name in "mnk" if name in rows | {"n"}]
    return {
        name: f"{name.upper()} from {size} to {round_up(size, multiple)}"
        for name, size in sizes
        if size % multiple and size > 1
    }


def _misaligned(groups: Groups, number: int, pricer: Pricer | None) -> Evidence | None:
    group = groups.all[number]
    work, call = group.work, group.call
    if not (work and call and work.family == "matmul"):
        return None
    unit = "tf32" if work.unit == "fp32" and Trait.TENSOR_CORES in group.traits else work.unit
    # The kernel's name outranks the shapes, which without strides leave the layout a guess.
    named = group.traits & (Trait.ALIGNED | Trait.UNALIGNED)
    if unit not in ("tf32", "fp16", "bf16") or named == Trait.ALIGNED:
        return None
    sizes = _misaligned_sizes(call, work, _ROW_BYTES // DTYPE_BYTES[unit])
    if not (sizes or named):
        return None
    remedy = f"pad {' and '.join(sizes.values())}" if sizes else "check M, strides and offsets"
    link = experiment_of(group, pricer.sheet if pricer else None)
    if link and "m" in sizes:
        # No layout of the experiment has rows of length M. The transposed product has them as N.
        swapped = {"m": work.params["n"], "n": work.params["m"], "layout": "nn"}
        link = {**link, "params": link["params"] | swapped}
    return Evidence(
        f"{group.name} {group.shapes}",
        f"{remedy}; ran {short_name(group.kernel)}",
        group.calls,
        group.time_s,
        _gain_s(groups, number, pricer, padded),
        link,
        events=groups.events(number),
    )


def misaligned(trace: Trace, groups: Groups, pricer: Pricer | None) -> Opportunity:
    cases = list(_by_kernel_name(trace, groups, Trait.UNALIGNED))
    cases += filter(None, (_misaligned(groups, n, pricer) for n in range(len(groups.all))))
    cases = [] if trace.is_rocm else combined(cases)  # the rule is NVIDIA's
    advice = (
        f"Rows that are not a multiple of {_ROW_BYTES} bytes keep cuBLAS off its fastest kernels. "
        "Pad the layer or the vocabulary."
    )
    return opportunity("misaligned_matmul", "Misaligned matmuls", advice, _BASIS, cases, "padding")


def plain_fp32(trace: Trace, groups: Groups, pricer: Pricer | None) -> Opportunity:
    sheet = pricer.sheet if pricer else None
    capability = trace.device.capability if trace.device else sheet.capability if sheet else (8, 0)
    unit = "tf32" if capability >= (8, 0) else "fp16"
    cases = list(_by_kernel_name(trace, groups, Trait.PLAIN_FP32))
    cases += [
        Evidence(
            f"{group.name} {group.shapes}",
            f"ran {short_name(group.kernel)}",
            group.calls,
            group.time_s,
            _gain_s(groups, number, pricer, _as_tf32 if unit == "tf32" else _as_fp16),
            experiment_of(group, sheet),
            events=groups.events(number),
        )
        for number, group in enumerate(groups.all)
        if group.work
        and group.work.unit == "fp32"
        and group.traits & (Trait.PLAIN_FP32 | Trait.TENSOR_CORES) == Trait.PLAIN_FP32
    ]
    advice = "These products run on the ordinary fp32 units. " + (
        "Use bf16 autocast, or allow tf32 in matmuls with "
        "`torch.set_float32_matmul_precision('high')`. Convolutions allow it by default, but cuDNN "
        "may pass it over for few channels or the NCHW layout."
        if unit == "tf32"
        else "This card has no tf32, so use fp16 autocast."
    )
    advice += " Precision falls, so check the results."
    has_tensor_cores = capability >= (7, 0)
    title = "fp32 off the tensor cores"
    cases = combined(cases) if has_tensor_cores else []
    return opportunity("fp32", title, advice, _BASIS, cases, "bf16" if unit == "tf32" else None)
