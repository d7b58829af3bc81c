"""Planning how to serve a language model, by the same code as `perfcore infer`."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from perfcore.api.display import Result
from perfcore.api.experiments import word
from perfcore.cli import infer as command
from perfcore.cli import plans
from perfcore.hardware import catalogue
from perfcore.llm.serving import search
from perfcore.llm.serving.plan import ServingPlan
from perfcore.results import export
from perfcore.results.export import Provenance, Records
from perfcore.ui.charts import serving
from perfcore.ui.charts.style import Chart

_File = str | os.PathLike[str]

_MOST_CURVES = 5
_LOADS = ("concurrency", "request_rate")
_SHOWN = ("fits", "ttft_s", "measured_ttft_s", "tpot_s", "measured_tpot_s", "tokens_per_s")


class ServingPlans(Result):
    """A row for each combination of settings, for each measured run, or for each cheap plan."""

    def __init__(self, found: command.Answer, has_demand: bool) -> None:
        self._found, self._has_demand = found, has_demand

    def __len__(self) -> int:
        return len(self._found.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """A row, as the command's JSON has it."""
        return dict(self._found.rows[index])

    @property
    def rows(self) -> list[dict[str, Any]]:
        """As in the command's JSON."""
        return list(self.to_dict()["rows"])

    @property
    def summary(self) -> str:
        return "\n".join(self._found.notes)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(export.to_json(self._found.rows, self._found.about)))

    def _tables(self) -> Mapping[str, Callable[[], Records]]:
        return {"rows": lambda: [plans.flat(row) for row in self._found.rows]}

    def _varying(self) -> list[str]:
        every = [row["params"] for row in self._found.rows]
        return [name for name in every[0] if len({params[name] for params in every}) > 1]

    def _charts(self) -> Mapping[str, Callable[[], Chart]]:
        found = self._found
        if found.rows and "search" in found.about:
            return {"cheapest": partial(serving.offers, found.plans, found.rows, self._has_demand)}
        curves: dict[str, ServingPlan] = {}
        rows: dict[str, list[dict[str, Any]]] = {}
        lengths = ("input_tokens", "output_tokens") if found.rows and "run" in found.rows[0] else ()
        apart = (*_LOADS, "requests_per_client", *lengths)
        names = [name for name in self._varying() if name not in apart] if found.rows else []
        for plan, row in zip(found.plans, found.rows, strict=True):
            if row["tpot_s"]:
                name = " ".join(f"{n}={row['params'][n]}" for n in names) or search.label(plan)
                curves.setdefault(name, plan)
                rows.setdefault(name, []).append(row)
        drawable = 0 < len(curves) <= _MOST_CURVES
        return {"frontier": partial(serving.frontier, curves, rows)} if drawable else {}

    def _origin(self) -> str:
        return f"Predicted for {self._found.about['device']['name']}"

    def _provenance(self) -> Provenance:
        return self._found.about

    def _preview(self) -> Records:
        rows = [plans.flat(row) for row in self._found.rows]
        names = [*self._varying(), *_SHOWN, "price_per_million_tokens"] if rows else []
        return [{n: row.get(n) for n in names} | {"fits": str(row["fits"])} for row in rows]


def infer(
    model: _File,
    /,
    *,
    gpu: str | None = None,
    bench: _File | Sequence[_File] = (),
    ttft_s: float | None = None,
    tpot_s: float | None = None,
    prices: Mapping[str, float] | None = None,
    **settings: object,
) -> ServingPlans:
    """Predict a model's TTFT, TPOT and throughput under a serving engine. It needs no GPU.

    `model` is a preset, a config.json or its folder, or a Hub name. Each of `settings` is a value,
    or a list or range of them. `bench` names files that `vllm bench serve` wrote, whose loads are
    then predicted. `ttft_s`, `tpot_s` or `prices`, which are of a card for an hour, start a search
    for the cheapest plans.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    files = [bench] if isinstance(bench, str | os.PathLike) else bench
    request = Namespace(
        model=os.fspath(model),
        values=[word(name, value) for name, value in given.items()],
        gpu=gpu and catalogue.key_for(gpu),
        points=None,
        bench=[*map(Path, files)],
        ttft=ttft_s,
        tpot=tpot_s,
        prices=[f"{name}={price}" for name, price in (prices or {}).items()],
    )
    return ServingPlans(command.answer(request), any(given.get(name) for name in _LOADS))
