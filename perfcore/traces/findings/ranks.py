"""A rank that the others wait for.

A collective ends on all ranks together, so it is shortest on the one that came last. This needs no
common clock.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from perfcore import units
from perfcore.traces.findings.base import Evidence, Opportunity, opportunity
from perfcore.traces.model import Ints, Kind, Spans, Trace
from perfcore.traces.summary import Summary

Collectives = Mapping[str, Ints]  # each one's durations in order, by name

_BLAME_SHARE = 2 / 3


def collectives(trace: Trace) -> Collectives:
    """Communication kernels or, without any, Gloo's annotations."""
    spans: Spans = trace.gpu.take(trace.gpu.kind == Kind.COMMUNICATION)
    if not len(spans):
        marks = trace.annotations
        gloo = [name for name in np.unique(marks.name) if trace.names[name].startswith("gloo:")]
        spans = marks.take(np.isin(marks.name, gloo))
        spans = spans.take(np.argsort(spans.start_ns, kind="stable"))
    return {trace.names[n]: spans.duration_ns[spans.name == n] for n in np.unique(spans.name)}


def matched_ns(ranks: Mapping[str, Collectives]) -> Ints:
    """Rank by collective, for the kinds that every rank ran equally often."""
    first, *others = ranks.values()
    shared = [n for n in first if all(len(other.get(n, ())) == len(first[n]) for other in others)]
    columns = [np.stack([rank[name] for rank in ranks.values()]) for name in shared]
    return np.concatenate([np.empty((len(ranks), 0), np.int64), *columns], axis=1)


def _cases(
    ranks: Mapping[str, Collectives], summaries: Mapping[str, Summary]
) -> Iterator[Evidence]:
    times_ns = matched_ns(ranks)
    if len(ranks) < 2 or not times_ns.size:
        return
    shortest_ns, next_ns = np.sort(times_ns, axis=0)[:2]
    last = times_ns.argmin(axis=0)
    delays_ns = np.bincount(last, next_ns - shortest_ns, len(ranks))
    slow = int(delays_ns.argmax())
    if delays_ns[slow] <= _BLAME_SHARE * delays_ns.sum():
        return
    label = list(ranks)[slow]
    own, others = summaries[label], [s for name, s in summaries.items() if name != label]
    delay_s = float(delays_ns[slow]) / 1e9
    gain_s = delay_s - float(delays_ns.sum() - delays_ns[slow]) / 1e9 / (len(ranks) - 1)
    detail = f"last to reach {int((last == slow).sum()):,} of {len(last):,} collectives"
    if own.gpu_span_s:
        gain_s = min(gain_s, min(other.exposed_communication_s for other in others))
        for what, name in (("computes", "compute_s"), ("idles", "idle_s")):
            usual_s = float(np.median([getattr(other, name) for other in others]))
            times = map(units.duration, (getattr(own, name), usual_s))
            detail += f"; {what} {' against '.join(times)}"
    yield Evidence(label, detail, int((last == slow).sum()), delay_s, gain_s)


def straggler(ranks: Mapping[str, Collectives], summaries: Mapping[str, Summary]) -> Opportunity:
    return opportunity(
        "straggler",
        "A straggling rank",
        "The other ranks wait for this one. If it computes for longer, check its share of the data "
        "and its clocks. If it idles for longer, check its host.",
        "How long it came after the next-to-last rank, less the same for the average other rank.",
        _cases(ranks, summaries),
    )
