"""Unions of time intervals. Kernels overlap, even on one stream, so durations cannot be added."""

import numpy as np

from perfcore.traces.model import Ints, Spans


class Union:
    """The disjoint intervals that some spans cover. The spans come in order of their start."""

    def __init__(self, spans: Spans) -> None:
        reach_ns = np.maximum.accumulate(spans.end_ns)
        opens = np.ones(len(spans), bool)
        opens[1:] = spans.start_ns[1:] > reach_ns[:-1]
        self.first: Ints = np.flatnonzero(opens)  # the span that opens each interval
        self.start_ns: Ints = spans.start_ns[opens]
        self.end_ns: Ints = reach_ns[np.roll(opens, -1)]
        self._before_ns = np.concatenate(([0], np.cumsum(self.end_ns - self.start_ns)))

    @property
    def total_ns(self) -> int:
        return int(self._before_ns[-1])

    def _until(self, time_ns: Ints) -> Ints:
        started = np.searchsorted(self.start_ns, time_ns, "right")
        ends_ns = np.concatenate(([0], self.end_ns))[started]
        covered_ns: Ints = self._before_ns[started] - np.maximum(ends_ns - time_ns, 0)
        return covered_ns

    def within(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """The covered time in each window."""
        return self._until(end_ns) - self._until(start_ns)
