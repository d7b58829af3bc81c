"""Reading a torch.profiler trace, by the same code as `perfcore trace`."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from perfcore import units
from perfcore.api.display import Result
from perfcore.findings import words
from perfcore.hardware import catalogue
from perfcore.results.export import FORMAT_VERSION, Provenance, Records
from perfcore.traces import document
from perfcore.traces.bundles import read_all
from perfcore.traces.report import Report, Run
from perfcore.traces.table_names import TABLES
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, Chart

_MOST_BARS = 12


class Trace(Result):
    """Where the time of one rank went."""

    def __init__(self, report: Report) -> None:
        self._report = report

    @property
    def wall_s(self) -> float | None:
        """From the first work on the GPU to the last, widened to whole steps."""
        return self._report.summary.wall_s

    @property
    def kernel_time_s(self) -> float:
        """The sum over all kernels."""
        return self._report.summary.kernel_time_s

    @property
    def idle_s(self) -> float:
        """The part of `wall_s` in which nothing ran on the GPU."""
        return self._report.summary.idle_s

    @property
    def summary(self) -> str:
        report = self._report
        totals = words(report.verdict, report.summary.totals)
        gains = (
            f"{found.title}: about {units.duration(found.gain_s)} to gain (estimated)."
            for found in report.findings
        )
        opening = totals if report.kernels else "The trace holds no work on a GPU."
        return "\n".join([opening, *gains, *report.notices])

    def to_dict(self) -> dict[str, Any]:
        whole = document.as_json(self._report)
        return {"format_version": FORMAT_VERSION, **self._provenance(), **whole}

    def _tables(self) -> Mapping[str, Callable[[], Records]]:
        return {n: partial(attrgetter(path), self._report) for n, path in TABLES.items()}

    def _charts(self) -> Mapping[str, Callable[[], Chart]]:
        report, charts = self._report, {}
        if report.ops:
            charts["ops"] = partial(self._ranking, "Operators", report.ops, "name")
        if report.kernels:
            charts["kernels"] = partial(self._ranking, "Kernels", report.kernels, "kernel")
        return charts

    def _ranking(self, what: str, records: Records, label: str) -> Chart:
        clock = "GPU" if self._report.kernels else "CPU"
        part, field = f"self {clock}", f"self_{clock.lower()}_s"
        bars = [(row[label], {part: row[field]}) for row in records[:_MOST_BARS]]
        key = f"The first {len(bars)} of {len(records):,}." * (len(bars) < len(records))
        return plots.stacked_bars(f"{what} by {clock} time", key, plots.SECONDS, {part: BLUE}, bars)

    def _origin(self) -> str:
        return f"From {self._report.heading}"

    def _provenance(self) -> Provenance:
        return document.provenance(self._report)

    def _preview(self) -> Records:
        names = ("name", "calls", "self_gpu_s", "self_cpu_s")
        return [{name: row.get(name) for name in names} for row in self._report.ops]


def read_trace(
    path: str | os.PathLike[str], /, *, gpu: str | None = None, rank: int | None = None
) -> Trace:
    """Read a .json or .json.gz file from torch.profiler, or a folder or archive of them.

    `gpu` names the card for the roofline and the predicted times, in place of the trace's own.
    `rank` picks one of a folder's traces, by default the first.
    """
    card = None if gpu is None else catalogue.key_for(gpu)
    ranks = Run(read_all(Path(path)))
    return Trace(ranks.report(ranks.label_of(rank), card))
