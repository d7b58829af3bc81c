"""What torch.compile would gain, by the model of Inductor that `perfcore module` uses.

That model follows tensors from one operator to the next. A trace has no addresses, so an input is
taken to be a recent result of the same size and type.
"""

from collections import deque
from dataclasses import replace
from itertools import count

import numpy as np

from perfcore.costmodel.aten.call import Storage, Tensor
from perfcore.costmodel.steps.changes import with_tensors
from perfcore.costmodel.steps.fusion import fused, is_fusible
from perfcore.costmodel.steps.operations import Allocation, Operation, Recording
from perfcore.costmodel.steps.timing import timed
from perfcore.traces.findings.base import Evidence, Opportunity, opportunity
from perfcore.traces.model import Floats, Trace
from perfcore.traces.prediction import Pricer
from perfcore.traces.work import Groups

_MOST_CALLS = 2000  # the first stand for all: steps and layers repeat
_FEWEST_CALLS = 12  # fewer are no model, and are left to the rule for chains
_RECENT = 8  # results
_WORTH_SHARE = 0.05  # of GPU time, as for a model's advice


def _linked(operations: list[Operation]) -> Recording:
    identities, recent = count(), deque[Tensor](maxlen=_RECENT)
    unread: dict[int, Allocation] = {}  # nothing here reads them, so something later does

    def stored(tensor: Tensor) -> Tensor:
        size_bytes = tensor.element_bytes if tensor.dtype != "unknown" else 2
        storage = Storage(next(identities), 0, tensor.elements * size_bytes, size_bytes)
        return replace(tensor, storage=storage)

    def read(tensor: Tensor) -> Tensor:
        for at, made in enumerate(candidates):
            if made.storage and (made.elements, made.dtype) == (tensor.elements, tensor.dtype):
                unread.pop(made.storage.identity, None)
                return replace(tensor, storage=candidates.pop(at).storage)
        return stored(tensor)

    linked = []
    for operation in operations:
        call, candidates = operation.call, list(reversed(recent))
        if operation.name == "copy_":  # as the cast or clone that it is a part of
            call = replace(call, name="aten::clone", arguments=call.arguments[1:2])
        if "backward" in operation.name:  # after the gradient comes what the forward pass saved
            saved = with_tensors(replace(call, arguments=call.arguments[1:]), stored).arguments
            gradient = with_tensors(replace(call, arguments=call.arguments[:1]), read).arguments
            call = replace(call, arguments=gradient + saved)
        else:
            call = with_tensors(call, read)
        if operation.work and operation.work.output:
            recent.append(result := stored(operation.work.output))
            assert result.storage is not None
            unread[result.storage.identity] = Allocation(0, 0, len(operations))
            call = replace(call, results=(result,))
        linked.append(operation._replace(call=call))
    return Recording((*linked,), unread)


def _cases(trace: Trace, groups: Groups, pricer: Pricer, left_ns: Floats) -> list[Evidence]:
    operations = {n: pricer.operations[n]._replace(compiled=True) for n in pricer.predictions}
    fusible = [
        n for n, each in operations.items() if is_fusible(each) and each.work and each.work.output
    ]
    calls = sum(groups.all[number].calls for number in fusible)
    if calls < _FEWEST_CALLS or any(group.name.startswith("triton_") for group in groups.all):
        return []
    operations = {n: each._replace(compiled=n in fusible) for n, each in operations.items()}
    first = np.sort(np.unique(groups.call_of_gpu_event, return_index=True)[1])
    numbers = [n for n in groups.of_gpu_event[first].tolist() if n in operations][:_MOST_CALLS]
    before_s = sum(pricer.predictions[n].kernel_time_s for n in numbers if operations[n].compiled)
    kernels = fused(_linked([operations[number] for number in numbers])).operations
    after_s = sum(
        each.kernel_time_s for each in timed([k for k in kernels if k.compiled], pricer.card)
    )
    if not before_s:
        return []
    events = np.isin(groups.of_gpu_event, fusible)
    time_s = float(trace.gpu.duration_ns[events].sum(dtype=float)) / 1e9
    gain_s = float(left_ns[events].sum()) / 1e9 - time_s * after_s / before_s
    detail = "elementwise operators, norms, casts and reductions"
    return [Evidence("Between the products", detail, calls, time_s, gain_s)]


def further_fusion(
    trace: Trace, groups: Groups, pricer: Pricer | None, left_ns: Floats, spare_s: float
) -> Opportunity:
    """`left_ns` is what the other findings leave of each GPU event, and `spare_s` of the GPU's
    lag behind the host."""
    cases = _cases(trace, groups, pricer, left_ns) if pricer else []
    least_s = _WORTH_SHARE * trace.gpu.duration_ns.sum(dtype=float) / 1e9
    cases = [replace(case, gain_s=min(case.gain_s, spare_s)) for case in cases]
    return opportunity(
        "compile",
        "Operators that torch.compile would fuse",
        "Inductor joins the operators between products into a few kernels, which read and write "
        "each tensor about once. Use `torch.compile(model)`.",
        "The cost model's time for Inductor's kernels, against what the other findings leave. A "
        "trace has no addresses, so links between operators are inferred from equal sizes.",
        (case for case in cases if case.gain_s > least_s),
        "compile",
    )
