"""`perfcore bench`: every kernel against its library peers."""

import argparse
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from tabulate import tabulate

from perfcore import sources, units
from perfcore.analysis import bench as benchmark
from perfcore.analysis.accuracy import SEED
from perfcore.cli import jobs, output
from perfcore.errors import InputError
from perfcore.experiments.spec import chosen_names, needs_triton
from perfcore.hardware import local
from perfcore.results import export

_Record = dict[str, Any]
_VERDICTS = {True: "met", False: "MISSED", None: ""}


def _times(value: float | None) -> str:
    return units.UNKNOWN if value is None else f"{value:.3f}×"


def _target(record: _Record) -> str:
    lowest = f" (lowest {record['lowest_target']:.2f}×)" if record["lowest_target"] else ""
    return f"{record['target']:.2f}×{lowest} {_VERDICTS[record['met']]}" if record["target"] else ""


def _group_table(name: str, records: Sequence[_Record]) -> str:
    """One line for each case, with every peer's time and every pairing's ratio."""
    records = [record for record in records if record["peer"] != benchmark.FASTEST]
    given = [case["params"] for case in records[0]["cases"]]
    table = {key: [str(case[key]) for case in given] for key in given[0]}
    table = {key: values for key, values in table.items() if len(set(values)) > 1}
    for record in records:
        table[record["peer"]] = [units.duration(case["peer_s"]) for case in record["cases"]]
    for record in records:
        ratios = [_times(case["speedup"]) for case in record["cases"]]
        table[f"{record['ours']}\nto {record['peer']}"] = ratios
    reasons = [case["reason"] for record in records for case in record["cases"] if case["reason"]]
    return "\n".join(
        [name, tabulate(table, "keys", disable_numparse=True), *dict.fromkeys(reasons)]
    )


def _report(records: Sequence[_Record], source: sources.Source, seed: int) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in source.versions.items())
    parts = [f"measured on {source.device.name} in bf16, on cases from seed {seed}; {versions}"]
    for name in dict.fromkeys(record["group"] for record in records):
        parts.append(_group_table(name, [record for record in records if record["group"] == name]))
    lines = [
        [record[key] for key in ("group", "ours", "peer")]
        + [_times(record[key]) for key in ("speedup", "lowest", "highest")]
        + [_target(record)]
        for record in records
    ]
    parts.append(tabulate(lines, ["group", "ours", "peer", "mean", "lowest", "highest", "target"]))
    parts.append(
        "A ratio is the peer's time over ours, so above 1 we are faster. Means are geometric."
    )
    if any(record["peer"] == benchmark.ROOFLINE for record in records):
        parts.append("Against the roofline, a ratio is the share of the datasheet's bandwidth.")
    if any(case["contended"] for record in records for case in record["cases"]):
        parts.append("Another process was computing on the GPU, so those groups are not judged.")
    return "\n\n".join(parts)


def _emit(
    records: Sequence[_Record], source: sources.Source, arguments: argparse.Namespace
) -> None:
    groups = list(dict.fromkeys(record["group"] for record in records))
    provenance = source.provenance(
        "bench", {"groups": groups, "load": "burst", "seed": arguments.seed}
    )
    flat = [
        {key: record[key] for key in ("group", "ours", "peer")}
        | case
        | {"params": " ".join(f"{name}={value}" for name, value in case["params"].items())}
        for record in records
        for case in record["cases"]
    ]
    as_json = partial(export.to_json, records, provenance)
    output.deliver(
        arguments, flat, provenance, as_json, lambda: _report(records, source, arguments.seed)
    )


def bench(arguments: argparse.Namespace) -> None:
    names = chosen_names(arguments.values, benchmark.GROUPS, "bench has no group")
    arguments.seed = SEED.parse(arguments.seed or secrets.randbelow(10**6))
    device = local.find(arguments.device)
    if reason := needs_triton(device):
        cause = f": {local.why_no_gpu()}" if not local.gpus() else ""
        raise InputError(f"bench times our kernels, and {reason}{cause}")
    source, records = sources.live(device), []
    for name in names:
        points = benchmark.GROUPS[name].points(device, arguments.seed)
        rows, job = jobs.measure(source, points, name, arguments.json)
        records += benchmark.compare(name, rows)
        if job.error or job.cancelled:
            break
    _emit(records, source, arguments)
    jobs.raise_if_stopped(job)
