"""Operators for kernels that have none: those of a CUDA graph, or launched before profiling began.

A graph's kernels are the launches of its capture, in order. Without the capture, a stretch of
kernels is taken to be the same work as an eager one with the same names and about the same time.
"""

import re
from collections.abc import Iterator
from functools import cache

import numpy as np

from perfcore.traces.model import NONE, Ints, Kind, Mask, Trace, look_up, named
from perfcore.traces.nesting import enclosing_operator

_GRAPH_LAUNCH = re.compile("GraphLaunch")
_KERNEL_LAUNCH = re.compile("Launch(Cooperative)?Kernel")
_BEGIN, _END = re.compile("StreamBeginCapture"), re.compile("StreamEndCapture")
_FEWEST_ALIKE = 8  # kernels in a row, unless a graph has fewer
_SIMILAR_TIME = 1.5


def is_replayed(trace: Trace) -> Mask:
    return np.isin(trace.gpu.launch, named(trace, trace.host, Kind.CALL, _GRAPH_LAUNCH))


def _captures(trace: Trace) -> dict[int, Ints]:
    """Each captured launch's operator, by the number of launches where that tells one capture."""
    host, found = trace.host, dict[int, list[Ints]]()
    begins, ends = (
        np.sort(host.start_ns[named(trace, host, Kind.CALL, p)]) for p in (_BEGIN, _END)
    )
    if not len(begins):
        return {}
    launches = named(trace, host, Kind.CALL, _KERNEL_LAUNCH)
    launches = np.setdiff1d(launches, np.append(trace.gpu.launch, host.parent[launches]))
    launches = launches[np.argsort(host.start_ns[launches], kind="stable")]
    for begin_ns in begins[begins < ends.max(initial=0)]:
        window = begin_ns, ends[np.searchsorted(ends, begin_ns)]
        inside = launches[slice(*np.searchsorted(host.start_ns[launches], window))]
        found.setdefault(len(inside), []).append(enclosing_operator(host, inside))
    return {count: alike[0] for count, alike in found.items() if len(alike) == 1}


class _Eager:
    """A trace's kernels that have an operator, stream by stream, with a letter for each name."""

    def __init__(self, trace: Trace) -> None:
        gpu = trace.gpu
        gpu = gpu.take((gpu.kind == Kind.KERNEL) & (gpu.operator != NONE) & ~is_replayed(trace))
        self._gpu = gpu.take(np.argsort(gpu.lane, kind="stable"))
        self._letters = {trace.names[n]: chr(1 + i) for i, n in enumerate(np.unique(gpu.name))}
        self._text = self.spelled(trace, self._gpu.name)
        self._stretches = cache(lambda text: list(self._alike(text)))

    def spelled(self, trace: Trace, names: Ints) -> str:
        return "".join(self._letters.get(trace.names[name], "\0") for name in names.tolist())

    def _alike(self, text: str) -> Iterator[tuple[slice, slice]]:
        """Stretches of the text, each with the one here that reads the same."""
        at, fewest = 0, min(_FEWEST_ALIKE, len(text))
        while at + fewest <= len(text):
            if "\0" in (start := text[at : at + fewest]) or start not in self._text:
                at += 1
                continue
            size, too_long = fewest, len(text) - at + 1
            while too_long - size > 1:
                middle = (size + too_long) // 2
                is_found = text[at : at + middle] in self._text
                size, too_long = (middle, too_long) if is_found else (size, middle)
            here = self._text.rfind(text[at : at + size])  # the last has had its warm-up
            yield slice(at, at + size), slice(here, here + size)
            at += size

    def operators(self, text: str, durations_ns: Ints) -> Ints:
        found = np.full(len(text), NONE)
        for there, here in self._stretches(text):
            times_ns = (
                durations_ns[there].sum(),
                (self._gpu.end_ns[here] - self._gpu.start_ns[here]).sum(),
            )
            if max(times_ns) <= _SIMILAR_TIME * min(times_ns):
                found[there] = self._gpu.operator[here]
        return found


def borrowed_operators(trace: Trace, lender: Trace) -> Ints:
    """For each GPU event that has no operator of its own, one of the lender's, or NONE."""
    gpu, found = trace.gpu, np.full(len(trace.gpu), NONE)
    replayed = is_replayed(trace)
    events = np.flatnonzero(gpu.is_kernel & (replayed | (gpu.launch == NONE)))
    if not (len(events) and lender.shapes):
        return found
    eager, captures, durations_ns = _Eager(lender), _captures(lender), gpu.duration_ns
    events = events[np.argsort(gpu.launch[events], kind="stable")]
    for run in np.split(events, np.flatnonzero(np.diff(gpu.launch[events])) + 1):
        # A graph's branches run side by side, and so not in the order of their capture.
        if replayed[run[0]] and len(run) in captures and len(np.unique(gpu.lane[run])) == 1:
            found[run] = captures[len(run)]
            continue
        kernels = run[gpu.kind[run] == Kind.KERNEL]
        if len(kernels) >= (1 if replayed[run[0]] else _FEWEST_ALIKE):
            kernels = kernels[np.argsort(gpu.lane[kernels], kind="stable")]
            text = eager.spelled(trace, gpu.name[kernels])
            found[kernels] = eager.operators(text, durations_ns[kernels])
    return np.where(look_up(lender.host.shape, found) != NONE, found, NONE)
