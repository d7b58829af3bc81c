"""Predicting and running experiments, by the same code as `perfcore predict` and `perfcore run`."""

import atexit
import json
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from perfcore import sources
from perfcore.analysis.explain import explanation
from perfcore.analysis.rows import Row, with_same_params
from perfcore.api.display import Result
from perfcore.cli import code_text, jobs, output
from perfcore.cli.experiments import requested_points
from perfcore.cli.points import MAX_POINTS
from perfcore.errors import InputError
from perfcore.experiments.sweeps import Sweep
from perfcore.hardware import catalogue, local
from perfcore.plugins.outline import limit_of
from perfcore.results import export
from perfcore.results.export import Provenance, Records
from perfcore.runner import code_reader
from perfcore.ui.charts import sweep
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.style import Axis, Chart

_METRICS = {"time": sweep.TIME, "rate": sweep.RATE, "bandwidth": sweep.BANDWIDTH}
_MOST_BARS = 40
_MOST_EXPLAINED_ROWS = 8
_WIDE_RATIO = 16  # an axis that spans this much is logarithmic

atexit.register(sources.shut_down)


class Rows(Result):
    """An experiment's results: a row for each variant at each point."""

    def __init__(self, rows: Sequence[Row], source: sources.Source, kind: str) -> None:
        self._exported, self._source, self._kind = rows, source, kind
        self._rows = rows = with_same_params(rows)
        first = rows[0].case.params
        self._varying = [n for n in first if any(row.case.params[n] != first[n] for row in rows)]

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def summary(self) -> str:
        first = self._rows[0]
        fixed = {n: v for n, v in first.case.params.items() if n not in self._varying}
        lines = [f"{first.experiment.name} {_settings(fixed)}"]
        if len(self._rows) <= _MOST_EXPLAINED_ROWS and not self._varying:
            said = explanation([row for row in self._rows if row.status == "ok"], limit_of)
            lines += [line.replace("**", "") for line in said]
        reasons = (f"{row.variant}: {row.reason}" for row in self._rows if row.reason)
        return "\n".join([*lines, *list(dict.fromkeys(reasons))[:_MOST_EXPLAINED_ROWS]])

    def to_dict(self) -> dict[str, Any]:
        records = [output.record(row, self._kind, nested=True) for row in self._exported]
        return dict(json.loads(export.to_json(records, self._provenance())))

    def code(self) -> list[dict[str, Any]]:
        """For each row, what `--code` gives: source, generated code, PTX, kernels and script."""
        return [code_text.record(row, code_reader.read(row)) for row in self._rows]

    def _tables(self) -> Mapping[str, Callable[[], Records]]:
        rows = self._exported
        return {"rows": lambda: [output.record(row, self._kind, nested=False) for row in rows]}

    def _charts(self) -> Mapping[str, Callable[[], Chart]]:
        timed = [row for row in self._rows if row.time_s or row.predicted_s]
        if not timed:
            return {}
        if len(self._varying) == 1 and timed[0].experiment.param(self._varying[0]).is_number:
            return {name: partial(self._sweep_chart, metric) for name, metric in _METRICS.items()}
        return {"time": partial(self._bar_chart, timed)} if len(timed) <= _MOST_BARS else {}

    def _sweep_chart(self, metric: sweep.Metric) -> Chart:
        (name,) = self._varying
        values = sorted({row.case.params[name] for row in self._rows})
        is_wide = values[-1] >= _WIDE_RATIO * values[0] > 0
        axis = Axis(self._rows[0].experiment.param(name).label, log=is_wide, base=2)
        along = Sweep(self._rows[-1].case.params, (name,), tuple(values))
        return sweep.sweep_chart(self._rows, along, axis, metric)

    def _bar_chart(self, rows: Sequence[Row]) -> Chart:
        names = [f"{row.variant} {_settings(self._own(row))}".strip() for row in rows]
        return bar_chart(rows, names)

    def _own(self, row: Row) -> dict[str, Any]:
        return {name: row.case.params[name] for name in self._varying}

    def _origin(self) -> str:
        verb = "Measured on" if any(row.measurement for row in self._rows) else "Predicted for"
        return f"{verb} {self._source.device.name}"

    def _provenance(self) -> Provenance:
        first = self._rows[0]
        settings = {n: v for n, v in first.case.params.items() if n not in self._varying}
        about = self._source.provenance(first.experiment.name, settings | {"load": first.load})
        return about | {"source": self._kind}

    def _preview(self) -> Records:
        return [
            self._own(row)
            | {"variant": row.variant, "roofline_s": row.roofline_s, "predicted_s": row.predicted_s}
            | {"measured_s": row.time_s, "status": None if row.status == "ok" else row.status}
            for row in self._rows
        ]


def _settings(params: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value!s:.40}" for name, value in params.items())


def word(name: str, value: object) -> str:
    """As the command line has it."""
    values = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    if not 0 < len(values) <= MAX_POINTS:
        raise InputError(f"{name} takes from 1 to {MAX_POINTS:,} values, got {len(values):,}")
    return f"{name}={','.join(map(str, values))}"


def _request(
    experiment: str,
    params: Mapping[str, object],
    variants: str | Sequence[str] | None,
    plugin: str | os.PathLike[str] | None,
) -> Namespace:
    return Namespace(
        experiment=experiment,
        values=[word(name, value) for name, value in params.items()],
        variants=variants if variants is None or isinstance(variants, str) else ",".join(variants),
        plugin=[] if plugin is None else [Path(plugin)],
        points=None,
    )


def predict(
    experiment: str,
    /,
    *,
    gpu: str | None = None,
    variants: str | Sequence[str] | None = None,
    plugin: str | os.PathLike[str] | None = None,
    **params: object,
) -> Rows:
    """Predict an experiment. It needs no GPU.

    `params` are the experiment's own, each a value or a list or range of them. `gpu` names a card
    of the catalogue. The default is this machine's, or else an H100. `plugin` is a file that
    declares the experiment.
    """
    source = sources.to_predict(gpu and catalogue.key_for(gpu))
    points = requested_points(_request(experiment, params, variants, plugin), source.device)
    return Rows(source.predict(points), source, "predicted")


def run(
    experiment: str,
    /,
    *,
    device: str | None = None,
    variants: str | Sequence[str] | None = None,
    plugin: str | os.PathLike[str] | None = None,
    sustained: bool = False,
    **params: object,
) -> Rows:
    """Check and time an experiment in a worker process, and keep the results in the store.

    `device` is "cuda:N" or "cpu". The default is the first GPU, or else the CPU. `sustained` times
    it under the power limit. The other arguments are those of `predict`.
    """
    source = sources.live(local.find(device))
    request = _request(experiment, params, variants, plugin)
    points = requested_points(request, source.device, sustained)
    if points != [source.ceilings_point()]:
        jobs.measure_ceilings(source, quiet=True)
    rows, job = jobs.measure(source, points, experiment, True, None)
    if job.cancelled:
        source.queue.cancel(jobs.VIEWER)  # this process goes on after Ctrl-C
    jobs.raise_if_stopped(job)
    return Rows(rows, source, "live")
