"""`perfcore run --counters`."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from perfcore import units
from perfcore.analysis import counters
from perfcore.analysis.rows import Row
from perfcore.cli import jobs
from perfcore.errors import InputError
from perfcore.findings import words
from perfcore.hardware import ncu
from perfcore.hardware.device import Device
from perfcore.plugins.outline import knows_bytes
from perfcore.results.types import COUNTERS, Point, Profile, result_key
from perfcore.runner.queue import Job
from perfcore.sources import LiveSource

MOST_CASES = 200  # each takes ten seconds or more
_HEADINGS = {
    "variant": "variant",
    "our_bytes": "our\ncount",
    "dram_bytes": "DRAM\nbytes",
    "l2_hit_share": "L2\nhits",
    "our_sectors_per_request": "our\nsectors",
    "sectors_per_request": "sectors a\nrequest",
    "theoretical_occupancy_share": "possible\noccupancy",
    "achieved_occupancy_share": "achieved\noccupancy",
    "our_tensor_core_share": "predicted\ntensor cores",
    "tensor_core_share": "tensor\ncores",
    "main_stall": "main\nstall",
}


def require(device: Device, points: Sequence[Point]) -> None:
    """Before anything is timed."""
    if reason := ncu.why_unavailable(device):
        raise InputError(reason)
    if (cases := sum(len(point.variants) for point in points)) > MOST_CASES:
        raise InputError(f"that is {cases:,} cases, and the limit with --counters is {MOST_CASES}")


def _without(row: Row, reason: str) -> Profile:
    return Profile(row.experiment.name, row.variant, row.case.params, reason=reason, counters=[])


def count(source: LiveSource, rows: Sequence[Row], quiet: bool) -> Job:
    """Give each row its counters from this job, or the reason why it has none."""
    job = source.count(jobs.VIEWER, [row for row in rows if not counters.why_not_counted(row)])
    jobs.wait(job, "counters", quiet)
    found = {each.key: each for each in list(job.results) if isinstance(each, Profile)}
    for row in rows:
        reason = counters.why_not_counted(row) or "the run stopped before them"
        key = result_key(row.variant, row.case.params, COUNTERS)
        row.counted = found.get(key) or _without(row, reason)
    return job


def read(source: LiveSource, rows: Sequence[Row], quiet: bool) -> Job:
    """Those of the rows that were timed, and so were checked."""
    for row in rows:
        row.counted = _without(row, "it was not timed")
    return count(source, [row for row in rows if row.time_s], quiet)


def explained(row: Row) -> dict[str, Any]:
    found = counters.findings(row, knows_bytes(row))
    return {"findings": [{"cause": each.cause, "text": each.text} for each in found]}


def report(rows: Sequence[Row], settings: Sequence[Sequence[str]]) -> str:
    """`settings` tell the rows' points apart."""
    records, lines = [], []
    for row, own in zip(rows, settings, strict=True):
        name = " ".join([*own, row.variant])
        if row.counters:
            records.append(counters.record(row, knows_bytes(row)) | {"variant": name})
            lines.append(f"{name}: {words(*counters.findings(row, knows_bytes(row)))}")
        elif row.counted and row.time_s:
            lines.append(f"{name} has no counters: {row.counted.reason}")
    table = {
        heading: [units.by_name(name, record[name]) for record in records]
        for name, heading in _HEADINGS.items()
        if any(record[name] is not None for record in records)
    }
    parts = [tabulate(table, "keys", disable_numparse=True), "\n".join(lines)]
    return "\n\n".join(filter(None, parts))
