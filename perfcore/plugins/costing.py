"""From what was traced and what was stated to each variant's cost."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from perfcore.costmodel.kernels import KernelCall
from perfcore.dtypes import DTYPES
from perfcore.modules.recorder import TRITON
from perfcore.modules.tensors import dtype_name, held_bytes, moved_bytes
from perfcore.plugins.outline import NO_UNIT, CountedCost, Origin
from perfcore.plugins.trace import Trace

_STATED = Origin("stated", "stated in the file")


class _Work(NamedTuple):
    flops: float
    unit: str
    origin: Origin


def refused(reason: str) -> CountedCost:
    unknown = Origin("unknown", "unknown")
    kernels = (KernelCall("unknown", 0, 1, NO_UNIT),)
    return CountedCost(
        0, NO_UNIT, kernels, 0, 0, flops_origin=unknown, traffic_origin=unknown, refusal=reason
    )


@dataclass(frozen=True)
class Costing:
    """What the variants of one point share."""

    inputs: list[torch.Tensor]
    reference: Trace
    stated_flops: float | None

    def _precision(self, *others: str) -> str:
        tensors = (*self.inputs, *(self.reference.outputs or ()))
        used = {*others, *(dtype_name(tensor.dtype) for tensor in tensors)}
        return next((name for name in reversed(DTYPES) if name in used), "fp32")

    def _work(self) -> _Work:
        """Where there are products, only they count, as in torch's counter and in MFU."""
        trace = self.reference
        if products := trace.products:
            unit = max(products, key=lambda call: call.flops).unit
        else:  # what could not be seen may be a product
            unit = self._precision() if trace.blind else "fp32"
        if self.stated_flops is not None:
            return _Work(self.stated_flops, unit, _STATED)
        if trace.blind:
            text = f"unknown, because of the reference: {trace.blind}"
            return _Work(0, NO_UNIT, Origin("unknown", text))
        if products:
            text = "counted from the reference's matrix products, at two for each multiply-add"
        else:
            text = "counted from the reference, at one for each element of each arithmetic operator"
        flops = sum(call.flops for call in products) or trace.eager_flops
        return _Work(flops, unit, Origin("counted", text))

    def _least_bytes(self, trace: Trace) -> tuple[int, str] | None:
        """The reference's outputs stand in for those of a variant that cannot be followed."""
        seen = next((t for t in (self.reference, trace) if t.outputs is not None), None)
        if seen is None:
            return None
        whole_bytes = moved_bytes([*self.inputs, *seen.captured]) + moved_bytes(seen.outputs or ())
        traced_bytes = round(sum(each.traffic_bytes for each in seen.kernels))
        if not seen.blind and 0 < traced_bytes < whole_bytes:
            return traced_bytes, "the outputs plus the part of the inputs that the reference reads"
        return whole_bytes, "the inputs plus the outputs"

    def cost(self, trace: Trace, stated_bytes: float | None) -> CountedCost:
        work, least = self._work(), self._least_bytes(trace)
        why_one = trace.blind
        if not (why_one or trace.kernels):
            return refused("it does no work: it returns no tensor, or only a view of an input")
        kernels = trace.kernels
        if why_one:
            outputs = self.reference.outputs or trace.outputs or self.inputs
            memory_bytes = max(moved_bytes(outputs), trace.peak_bytes)
            kernels = [KernelCall("one kernel", work.flops, least[0] if least else 1, work.unit)]
            origin = Origin("unknown", f"unknown, since {why_one}")
            if least:
                origin = Origin("assumed", f"taken as {least[1]}, moved once, since {why_one}")
        else:
            memory_bytes = trace.peak_bytes
            whose = (
                "its one operator" if len(kernels) == 1 else f"each of its {len(kernels)} operators"
            )
            origin = Origin("counted", f"counted as the inputs plus the outputs of {whose}")
        if stated_bytes is not None:
            share = stated_bytes / max(sum(call.traffic_bytes for call in kernels), 1)
            kernels = [replace(call, traffic_bytes=call.traffic_bytes * share) for call in kernels]
            origin = _STATED
        if not any(call.traffic_bytes for call in kernels):
            return refused("its tensors are empty")
        unit = work.unit
        if origin.kind == "unknown" or NO_UNIT in (unit, *(call.unit for call in kernels)):
            unit, kernels = NO_UNIT, [replace(call, unit=NO_UNIT) for call in kernels]
        return CountedCost(
            work.flops,
            unit,
            (*kernels,),
            held_bytes([*self.inputs, *trace.captured]),
            memory_bytes,
            flops_origin=work.origin,
            traffic_origin=origin,
            least_bytes=least[0] if least else 0,
            by_operator=not why_one,
            precision=self._precision(work.unit),
            needs="triton" if trace.blind == TRITON else "",
        )
