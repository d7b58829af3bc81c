"""Adam's update as a series of `foreach` operators, where one fused kernel would do."""

import re
from collections.abc import Iterator

import numpy as np

from perfcore.traces.findings.base import Evidence, Opportunity, opportunity
from perfcore.traces.intervals import Union
from perfcore.traces.model import Kind, Trace, look_up, named

_STEP = re.compile(r"^Optimizer\.step#AdamW?\.")
_FOREACH, _UPDATE = re.compile("^aten::_foreach_"), re.compile("^aten::_foreach_addcdiv_")
# The fused kernel reads four lists and writes three. The last `foreach` reads three and writes one.
_FUSED_UPDATES = 7 / 4


def _cases(trace: Trace) -> Iterator[Evidence]:
    host, gpu, marks = trace.host, trace.gpu, trace.annotations
    if not len(steps := marks.take(named(trace, marks, Kind.ANNOTATION, _STEP))):
        return
    launched_ns = look_up(host.start_ns, gpu.launch)
    inside = Union(steps.take(np.argsort(steps.start_ns))).within(launched_ns, launched_ns + 1) > 0
    passes, updates = (
        np.flatnonzero(inside & np.isin(gpu.operator, named(trace, host, Kind.OPERATOR, pattern)))
        for pattern in (_FOREACH, _UPDATE)
    )
    time_s, update_s = (float(gpu.duration_ns[each].sum()) / 1e9 for each in (passes, updates))
    if update_s:
        name, gain_s = trace.names[steps.name[0]], time_s - _FUSED_UPDATES * update_s
        detail = f"{len(passes):,} foreach kernels"
        yield Evidence(name, detail, len(steps), time_s, gain_s, events=passes.tolist())


def unfused_adam(trace: Trace) -> Opportunity:
    return opportunity(
        "unfused_optimizer",
        "An unfused optimizer",
        "Each of Adam's operations makes its own pass over the parameters or their moments. "
        "Pass `fused=True` to the optimizer.",
        "The time above one pass over parameters, gradients and moments, at the bandwidth of the "
        "update's last kernel.",
        _cases(trace),
        "fused_optimizer",
    )
