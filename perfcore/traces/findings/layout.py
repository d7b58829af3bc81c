"""Convolutional networks that would run faster in channels_last."""

import re
from collections.abc import Iterator
from dataclasses import replace

from perfcore import units
from perfcore.costmodel.steps.changes import channels_last, is_convolution
from perfcore.traces.findings.base import Evidence, Opportunity, combined, opportunity
from perfcore.traces.model import Trace
from perfcore.traces.prediction import Pricer
from perfcore.traces.work import Groups

_WORTH_SHARE = 0.05  # of GPU time, as for a model's advice
_TRANSPOSES = re.compile("nchwToNhwc")


def _cases(trace: Trace, groups: Groups, pricer: Pricer) -> Iterator[Evidence]:
    """An operator that would be slower has a negative gain."""
    operations = [pricer.operations[number] for number in pricer.predictions]
    convolutions = [each.call.tensors() for each in filter(is_convolution, operations)]
    laid_out = sum(any(tensor.is_channels_last for tensor in each) for each in convolutions)
    # Without strides, only cuDNN's own transposes show that the layout is NCHW.
    has_strides = any(tensor.strides for each in convolutions for tensor in each)
    if 2 * laid_out >= len(convolutions):
        return
    if not (has_strides or any(map(_TRANSPOSES.search, trace.names))):
        return
    for number, after_s in pricer.kernel_times_s(channels_last(operations)).items():
        group, before_s = groups.all[number], pricer.predictions[number].kernel_time_s
        if before_s and after_s != before_s:
            # What ran faster than predicted has that much less to gain, and no less to lose.
            scale = min(group.time_s / before_s, group.calls) if after_s < before_s else group.calls
            gain_s = (before_s - after_s) * scale
            events = groups.events(number)
            yield Evidence(group.name, "in NCHW", group.calls, group.time_s, gain_s, events=events)


def nchw(trace: Trace, groups: Groups, pricer: Pricer | None, spare_s: float) -> Opportunity:
    """`spare_s` is how much faster the GPU could be before the host became the limit."""
    cases = combined(_cases(trace, groups, pricer)) if pricer else []
    net_s, gains_s = sum(c.gain_s for c in cases), sum(max(c.gain_s, 0) for c in cases)
    advice = (
        "Tensor cores read NHWC, so cuDNN transposes NCHW tensors for each convolution, and batch "
        "norm has slower kernels for them. Convert the model and its inputs with "
        "`.to(memory_format=torch.channels_last)`, or `channels_last_3d` for volumes."
    )
    if spare_s < net_s:
        advice += f" The kernels would gain {units.duration(net_s)}, but the host limits that."
    gain_s = min(net_s, spare_s)
    is_worth = gain_s > _WORTH_SHARE * trace.gpu.duration_ns.sum(dtype=float) / 1e9
    return opportunity(
        "channels_last",
        "Convolutions in NCHW",
        advice,
        "The cost model's time for each operator in both layouts, less what some would lose.",
        (replace(case, gain_s=case.gain_s * gain_s / gains_s) for case in cases if is_worth),
        "channels_last",
    )
