"""Runs of kernels that one fused kernel could replace."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from perfcore.costmodel.aten import products
from perfcore.costmodel.aten.call import Tensor
from perfcore.traces.findings.base import Evidence, Opportunity, combined, opportunity
from perfcore.traces.model import NONE, Kind, Trace
from perfcore.traces.work import Group, Groups, Trait

_SHORTEST_CHAIN = 3
_MOST_NAMED = 8
_SIMILAR_TIME = 4
_LINK_SHARE = 0.4  # without shapes: a write or a read, of the two or three that an operator makes
_MOST_BETWEEN = 24  # operators: scaling, capping, masks, casts, dropout, and copies of the values
_SOFTMAXES = ("aten::_softmax", "aten::_softmax_backward_data")


class _Step(NamedTuple):
    """One operator call's kernels on a stream."""

    group: Group
    time_s: float
    start_s: float
    end_s: float
    events: tuple[int, ...]

    @property
    def output(self) -> Tensor | None:
        return self.group.work.output if self.group.work else None

    def spans(self, elements: int) -> bool:
        """Whether any of its inputs is that large."""
        inputs = self.group.call.tensors() if self.group.call else []
        return any(tensor.elements == elements for tensor in inputs)

    def reads(self, tensor: Tensor) -> bool:
        inputs = self.group.call.tensors() if self.group.call else []
        return any((t.elements, t.dtype) == (tensor.elements, tensor.dtype) for t in inputs)


def _runs(trace: Trace, groups: Groups, wanted: list[bool]) -> Iterator[list[_Step]]:
    """Each unbroken run of the wanted groups' calls on a stream that is long enough to fuse."""
    gpu, calls = trace.gpu, groups.call_of_gpu_event
    events = np.flatnonzero((gpu.kind == Kind.KERNEL) & (calls != NONE))
    if not len(events := events[np.argsort(gpu.lane[events], kind="stable")]):
        return
    first = np.flatnonzero(np.diff([calls[events], gpu.lane[events]], prepend=NONE).any(axis=0))
    numbers = groups.of_gpu_event[events[first]]
    is_wanted = np.array(wanted)[numbers]
    changes = np.diff([is_wanted, gpu.lane[events[first]]], prepend=NONE).any(axis=0)
    starts = np.flatnonzero(changes)
    stops = np.append(starts[1:], len(first))
    kept = is_wanted[starts] & (stops - starts >= _SHORTEST_CHAIN)
    time_s = np.add.reduceat(gpu.duration_ns[events], first) / 1e9
    end_s = np.maximum.reduceat(gpu.end_ns[events], first) / 1e9
    times = [column.tolist() for column in (time_s, gpu.start_ns[events[first]] / 1e9, end_s)]
    listed, edges = tuple(events.tolist()), [*first.tolist(), len(events)]
    for start, stop in zip(starts[kept].tolist(), stops[kept].tolist(), strict=True):
        its_groups = map(groups.all.__getitem__, numbers[start:stop].tolist())
        its_events = [listed[a:b] for a, b in pairwise(edges[start : stop + 1])]
        yield list(map(_Step, its_groups, *(each[start:stop] for each in times), its_events))


def _names(steps: list[_Step]) -> str:
    names = [step.group.name.removeprefix("aten::") for step in steps]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " → ".join(names)


def _evidence(steps: list[_Step], detail: str, gain_s: float, link: Any) -> Evidence:
    time_s, window_s = sum(step.time_s for step in steps), (steps[0].start_s, steps[-1].end_s)
    # The products around attention's scores stay.
    events = [e for step in steps if step.group.name not in products.MATMULS for e in step.events]
    return Evidence(_names(steps), detail, 1, time_s, gain_s, link, window_s, events)


def _saved_s(before: _Step, after: _Step) -> float:
    """The time to write one's result and read it back, if the other seems to read it."""
    if before.group.work and after.group.work and before.output:
        if not after.reads(before.output):
            return 0.0
        size_bytes = before.output.dense_bytes
        traffic = (before.group.work.traffic_bytes, after.group.work.traffic_bytes)
        shares = [min(size_bytes / max(total_bytes, 1), 0.5) for total_bytes in traffic]
        return before.time_s * shares[0] + after.time_s * shares[1]
    one_s, other_s = before.time_s, after.time_s
    similar = one_s <= _SIMILAR_TIME * other_s and other_s <= _SIMILAR_TIME * one_s
    has_shapes = before.group.call or after.group.call
    return _LINK_SHARE * min(one_s, other_s) if similar and not has_shapes else 0


def _is_chain(steps: list[_Step]) -> bool:
    """One operator over and over is more likely a loop over separate tensors."""
    return len(steps) >= _SHORTEST_CHAIN and len({step.group.name for step in steps}) > 1


def _chain(steps: list[_Step], gain_s: float) -> Evidence:
    outputs = [step.output for step in steps if step.output]
    if not outputs:
        return _evidence(steps, "no shapes recorded", gain_s, None)
    tensor = max(outputs, key=lambda output: output.dense_bytes)
    link = {"name": "fusion", "params": {"elements": tensor.elements, "dtype": tensor.dtype}}
    return _evidence(steps, f"on {tensor.dtype}{list(tensor.sizes)}", gain_s, link)


def _chains(run: list[_Step]) -> Iterator[Evidence]:
    steps, gain_s = run[:1], 0.0
    for step in run[1:]:
        if not (saved_s := _saved_s(steps[-1], step)):
            if _is_chain(steps):
                yield _chain(steps, gain_s)
            steps, gain_s = [], 0.0
        steps.append(step)
        gain_s += saved_s
    if _is_chain(steps):
        yield _chain(steps, gain_s)


def pointwise_chains(trace: Trace, groups: Groups) -> Opportunity:
    runs = _runs(trace, groups, [group.traits == Trait.POINTWISE for group in groups.all])
    return opportunity(
        "unfused_chain",
        "Unfused pointwise chains",
        "Each of these kernels writes a tensor that the next seems to read. "
        "`torch.compile` or a fused kernel keeps it on the chip.",
        "The share of their traffic that passes from one to the next. A trace has no addresses, so "
        "a link is inferred from equal sizes, or without shapes from similar times. "
        "Tensors that the backward pass needs would still be written.",
        combined(case for run in runs for case in _chains(run)),
        "compile",
    )


def _scores(steps: list[_Step]) -> Evidence | None:
    """From one batched product to the next, if the steps between them are a softmax of scores."""
    first, *between, last = steps
    softmax = next((step for step in between if step.group.name in _SOFTMAXES), None)
    if softmax is None:
        return None
    scores = softmax.output
    if not (scores and first.output and first.group.work):
        return _evidence(steps, "no shapes recorded", sum(step.time_s for step in between), None)
    if len(scores.sizes) < 3 or scores.elements != first.output.elements:
        return None
    if not last.reads(first.output):
        return None
    gain_s = sum(step.time_s for step in between if step.spans(scores.elements))
    *outer, queries, keys = scores.sizes
    params = {
        "batch": prod(outer[:-1]),
        "heads": outer[-1],
        "seq": keys,
        "head_dim": first.group.work.params["k"],
        "direction": "forward" if softmax.group.name == _SOFTMAXES[0] else "backward",
        "dtype": first.output.dtype,
    }
    link = {"name": "attention", "params": params} if queries == keys else None
    return _evidence(steps, f"scores of {scores.dtype}{list(scores.sizes)}", gain_s, link)


def _materialised(stream: list[_Step]) -> Iterator[Evidence]:
    steps: list[_Step] = []
    for step in stream:
        if step.group.name in products.MATMULS and "bmm" in step.group.name:
            if steps and (case := _scores([*steps, step])):
                yield case
            steps = [step]
        elif step.group.name in products.MATMULS or len(steps) > _MOST_BETWEEN:
            steps = []
        elif steps:
            steps.append(step)


def attention_scores(trace: Trace, groups: Groups) -> Opportunity:
    has_softmax = any(group.name in _SOFTMAXES for group in groups.all)
    streams = _runs(trace, groups, [True] * len(groups.all)) if has_softmax else ()
    return opportunity(
        "materialised_attention",
        "Attention scores written to memory",
        "A softmax sits between two batched products, so every score crosses the memory bus "
        "several times. Use `scaled_dot_product_attention`, in fp16 or bf16.",
        "The time of the kernels that pass over the scores. The products would speed up too.",
        combined(case for stream in streams for case in _materialised(stream)),
        "fused_attention",
    )
