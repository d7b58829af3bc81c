"""The request rate that a server sustains, and latency percentiles below it."""

from dataclasses import dataclass

import numpy as np

from perfcore.costmodel.counts.matmul import round_up
from perfcore.llm.serving.engine import Run, simulate
from perfcore.llm.serving.step_times import StepTimes
from perfcore.llm.serving.traffic import Floats, Traffic

MAX_REQUESTS = 5000
PERCENTILES = (50, 90, 99)
WARM_UP_SHARE = 0.1  # of the requests: they meet an empty server, so percentiles leave them out
CURVE_LOADS = (0.05, 0.25, 0.45, 0.6, 0.75, 0.85, 0.95)  # shares of a policy's own capacity
_LEAST_REQUESTS = 1000
_REQUESTS_PER_SLOT, _LEAST_PER_SLOT = 20, 3
_SATURATING_BATCHES = 8


@dataclass(frozen=True)
class Server:
    traffic: Traffic
    times: StepTimes
    slots: int
    policy: str

    def run(self, count: int, rate_per_s: float | None = None) -> Run:
        return simulate(self.traffic.draw(count, rate_per_s), self.times, self.slots, self.policy)

    def requests_at(self, load: float) -> int:
        """At this share of capacity. A lighter load takes fewer requests to last as long."""
        most = max(min(MAX_REQUESTS, _REQUESTS_PER_SLOT * self.slots), _LEAST_PER_SLOT * self.slots)
        return max(_LEAST_REQUESTS, round(most * min(load, 1)))

    def capacity_per_s(self) -> float:
        """Requests admitted per second from an endless queue. At or above it, queues only grow.

        The first two batches and the final draining are left out.
        """
        first = 2 * self.slots
        counted = round_up(max(_LEAST_REQUESTS, _SATURATING_BATCHES * self.slots), self.slots)
        start_s = self.run(first + counted + 1).start_s
        return counted / float(start_s[-1] - start_s[first])


def percentiles_s(latencies_s: Floats) -> dict[int, float]:
    """Empty where there is no latency, as between the tokens of one-token answers."""
    settled_s = latencies_s[int(WARM_UP_SHARE * len(latencies_s)) :]
    if not len(settled_s):
        return {}
    return dict(zip(PERCENTILES, np.percentile(settled_s, PERCENTILES).tolist(), strict=True))
