"""Training plans, by the same code as `perfcore train`."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from perfcore.api.display import Result
from perfcore.api.experiments import word
from perfcore.cli import jobs, plans
from perfcore.cli import train as command
from perfcore.errors import InputError, quoted
from perfcore.hardware import catalogue
from perfcore.results import export
from perfcore.results.export import Provenance, Records
from perfcore.ui.charts.style import Chart
from perfcore.ui.training import step_charts

_PREVIEWED = ("predicted_memory_bytes", "predicted_s", "tokens_per_s", "time_s", "days")


class TrainingPlan(Result):
    """A row for each setting of a training step, or of a whole run."""

    def __init__(self, found: Sequence[command.Planned], arguments: Namespace) -> None:
        self._found, self._arguments = found, arguments

    def __len__(self) -> int:
        return len(self._found)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """As in the command's JSON."""
        return list(self.to_dict()["rows"])

    @property
    def summary(self) -> str:
        rows = [each.row for each in self._found]
        fitting = f"{sum(bool(row['fits']) for row in rows):,} of {len(rows):,} settings fit."
        lines = [fitting] * (len(rows) > 1 or not self._found[0].forecast)
        return "\n".join([*lines, *command.sentences(self._found), *command.notes(self._found)])

    def to_dict(self) -> dict[str, Any]:
        rows = [each.row for each in self._found]
        return dict(json.loads(export.to_json(rows, self._provenance())))

    def _tables(self) -> Mapping[str, Callable[[], Records]]:
        return {"rows": lambda: [plans.flat(each.row) for each in self._found]}

    def _charts(self) -> Mapping[str, Callable[[], Chart]]:
        forecasts = [each.forecast for each in self._found if each.forecast]
        if "place" in self._found[0].row and any(each.fits for each in forecasts):
            return {"ranking": partial(step_charts.ranking_chart, forecasts)}
        charts = {"time": step_charts.time_chart, "memory": step_charts.memory_chart}
        charts["timeline"] = step_charts.timeline_chart
        return {name: partial(charts[name], *forecasts) for name in charts if len(forecasts) == 1}

    def _origin(self) -> str:
        verb = "Measured on" if self._arguments.measure else "Predicted for"
        return f"{verb} {plans.card_names([each.point for each in self._found])}"

    def _provenance(self) -> Provenance:
        kind = "live" if self._arguments.measure else "predicted"
        return plans.provenance("train", self._arguments, [e.point for e in self._found], kind)

    def _preview(self) -> Records:
        rows = [each.row for each in self._found]
        varying = [
            n for n, v in rows[0]["params"].items() if any(r["params"][n] != v for r in rows)
        ]
        return [
            {name: str(row["params"][name]) for name in varying}
            | {name: row.get(name) for name in _PREVIEWED}
            | {"fits": "yes" if row["fits"] else "no"}
            for row in rows
        ]


def train(
    model: str | os.PathLike[str],
    /,
    *,
    gpu: str | None = None,
    rank: bool = False,
    measure: bool = False,
    device: str | None = None,
    points: str | os.PathLike[str] | None = None,
    **settings: object,
) -> TrainingPlan:
    """Plan training or fine-tuning a language model. It needs no GPU.

    `model` is a preset, a config.json, its folder or a Hub name. `settings` are the command's, each
    a value or a list or range of them. `gpu` names a card of the catalogue: by default this
    machine's, or else an H100. With `rank`, the settings that you leave out are searched, and the
    fastest that fits comes first. `measure` also runs each step on `device`, "cuda:N" or "cpu".
    """
    if not isinstance(rank, bool):
        raise InputError(f"rank=True ranks the settings; for LoRA, give lora_rank={quoted(rank)}")
    arguments = Namespace(
        model=os.fspath(model),
        values=[word(name, value) for name, value in settings.items()],
        points=points and Path(points),
        ignore_extra_columns=False,
        gpu=gpu and catalogue.key_for(gpu),
        rank=rank,
        measure=measure,
        device=device,
        json=True,  # which also keeps it quiet
    )
    found = command.plan(arguments)
    if measure:
        jobs.raise_if_stopped(command.measure(found, quiet=True))
    return TrainingPlan(found, arguments)
