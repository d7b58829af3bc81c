"""Each topic's default view on the local device: `python benchmarks/topics.py [NAME ...]`.

It prints the median error away from the probes (target 15%), the time that the view takes once it
is compiled (target 15 s), and the page's sentence on the effect.
"""

import statistics
import sys
import time

from tabulate import tabulate

from perfcore import sources, units
from perfcore.cli import jobs
from perfcore.experiments import registry
from perfcore.experiments.results import Results
from perfcore.experiments.spec import Experiment, chosen_names
from perfcore.experiments.sweeps import opening_points
from perfcore.findings import words
from perfcore.hardware import local


def _median(errors: list[float]) -> str:
    return units.percent(statistics.median(errors) if errors else None)


def _figures(source: sources.LiveSource, topic: Experiment) -> tuple[dict[str, object], list[str]]:
    name, points = topic.name, opening_points(topic, source.device)
    compiling = {variant.name for variant in topic.variants if variant.compiles}
    rows = source.rows(points)
    first, rest = rows[: len(points[0].variants)], [r for r in rows if r.variant not in compiling]
    for batch in (first, rest):  # the first compiles, and only the second is timed
        started_s = time.monotonic()
        jobs.wait(job := source.measure(jobs.VIEWER, batch, again=True), name, quiet=True)
        jobs.raise_if_stopped(job)
    took_s = time.monotonic() - started_s

    rows = source.rows(points)
    timed = [row for row in rows if row.time_s and not row.is_probe]
    pairs = [(each.predicted(r), each.measured(r)) for each in topic.readings for r in timed]
    also = topic.also(points[0])
    swept = source.rows([point for point in points if point not in also])
    results = Results(rows[: len(first)], swept, source.rows(also), next(iter(topic.axes)))
    faults = [f"{r.variant} {r.status}: {r.reason}" for r in rows if r.measurement and not r.time_s]
    record = {
        "experiment": name,
        "timings": len(timed),
        "median error": _median([row.error for row in timed if row.error is not None]),
        "of its reading": _median([abs(p / m - 1) for p, m in pairs if p and m]),
        "took": units.duration(took_s),
    }
    return record, [
        f"{name}: {line}" for line in (words(*topic.takeaway(results)), *faults) if line
    ]


def main() -> None:
    source = sources.live(local.find())
    drawn = [each.name for page in registry.pages().values() for each in page]
    topics = map(registry.find, chosen_names(sys.argv[1:], drawn, "no page draws"))
    records = []
    try:
        jobs.measure_ceilings(source, quiet=True)
        print(source.device.name, dict(source.versions), source.card().label)
        for topic in (each for each in topics if source.device.is_gpu or not each.needs_gpu):
            record, lines = _figures(source, topic)
            records.append(record)
            print(*lines, sep="\n", flush=True)
    finally:
        sources.shut_down()
        print(tabulate(records, "keys"))


if __name__ == "__main__":
    main()
