"""DRAM's bytes against our counts: `python benchmarks/counters.py [NAME ...]`, on a GPU with ncu.

It reads the counters of each memory-bound variant at its experiment's defaults. The target is a
difference within 10%, and otherwise a cause that the page names.
"""

import statistics
import sys

from tabulate import tabulate

from perfcore import sources, units
from perfcore.analysis.counters import TOLERANCE, findings
from perfcore.cli import counters, jobs
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import chosen_names
from perfcore.hardware import local, ncu


def main() -> None:
    source = sources.live(local.find())
    if reason := ncu.why_unavailable(source.device):
        sys.exit(reason)
    drawn = [name for name, each in EXPERIMENTS.items() if each.page and each.on_roofline]
    names = chosen_names(sys.argv[1:], drawn, "no page has a roofline of")
    try:
        jobs.measure_ceilings(source, quiet=True)
        points = [EXPERIMENTS[name].point(source.device) for name in names]
        planned = source.predict(points, to_measure=True)
        rows = [r for r in planned if r.measurable and r.plain and r.plain.limit == "memory"]
        jobs.raise_if_stopped(counters.count(source, rows, quiet=False))
    finally:
        sources.shut_down()
    records, errors = [], []
    for row in rows:
        ours_bytes, dram_bytes = row.cost.traffic_bytes, row.counters and row.counters.dram_bytes
        error = dram_bytes / ours_bytes - 1 if dram_bytes else None
        errors += [] if error is None else [abs(error)]
        causes = ", ".join(each.cause for each in findings(row) if each.cause != "stall")
        records.append(
            {"experiment": row.experiment.name, "variant": row.variant}
            | {"ours": units.size(ours_bytes), "DRAM": units.size(dram_bytes or None)}
            | {
                "difference": units.percent(error),
                "why": causes or (row.counted and row.counted.reason),
            }
        )
    print(source.device.name, dict(source.versions), tabulate(records, "keys"), sep="\n")
    if errors:
        within = f"{sum(error <= TOLERANCE for error in errors)} of {len(rows)} within 10%"
        print(f"mean {statistics.mean(errors):.1%}, worst {max(errors):.1%}, {within}")


if __name__ == "__main__":
    main()
