"""Checking a plan on the card: how many layers to run, and what they say of the whole model."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perfcore import units
from perfcore.analysis.rows import LONGEST_CALL_S, Row
from perfcore.errors import InputError
from perfcore.experiments.spec import Experiment
from perfcore.experiments.whole_model import depth, running_model
from perfcore.hardware.device import Device
from perfcore.llm.model import Model
from perfcore.results.types import Params, Point

Predict = Callable[[Iterable[Point]], list[Row]]

_FILLED_SHARE = 0.9  # of the card; the rest is left for the allocator's fragmentation
_GRAPH_RATIO = 1.3  # a graph's pool cannot give a freed block back to make a larger one


def _excess(row: Row) -> str:
    """Why the card should not be asked for this."""
    device, ratio = row.case.device, 1 if row.eager else _GRAPH_RATIO
    needed_bytes = row.cost.input_bytes + ratio * row.cost.memory_bytes
    if needed_bytes > (room_bytes := _FILLED_SHARE * device.capacity_bytes):
        return f"needs {units.size(needed_bytes)}, and a check may use {units.size(room_bytes)}"
    if (row.predicted_s or 0) > (limit_s := LONGEST_CALL_S[device.kind]):
        return (
            f"takes {units.duration(row.predicted_s)}, and the limit is {units.duration(limit_s)}"
        )
    return ""


def _fewest_layers(model: Model) -> int:
    """Layers stand for the whole model only if they hold each of its kinds of block."""
    kinds = [(type(layer.mixer), type(layer.mlp)) for layer in model.layers]
    return 1 + max(map(kinds.index, set(kinds)))


def plan_point(experiment: Experiment, given: Params, device: Device, predict: Predict) -> Point:
    """The point with as many layers as can be run. Raises, with the reason, if that is none.

    `given` may also name `variants`.
    """
    given = dict(given)
    variants = experiment.choose_variants(given.pop("variants", None))

    def point(layers: int) -> Point:
        params = experiment.resolve(given | {"layers": layers}, device)
        return Point(experiment.name, params, variants, "sustained")

    def excess(layers: int) -> str:
        return next(filter(None, map(_excess, predict([point(layers)]))), "")

    for row in predict([whole := point(0)]):
        if row.status == "unsupported":
            raise InputError(row.reason)
    if not excess(0):
        return whole
    model = running_model(whole.params)
    if problem := excess(fewest := _fewest_layers(model)):
        raise InputError(f"even a run of {units.count(fewest, 'layer')} {problem}")
    more = range(fewest + 1, len(model.layers))
    return point(fewest + bisect_left(more, True, key=lambda layers: bool(excess(layers))))


class Figure(NamedTuple):
    """A time or a size of what was run, and the prediction for all layers if that was fewer."""

    predicted: float | None
    measured: float | None
    whole: float | None = None

    @property
    def error(self) -> float | None:
        """Signed: above zero, the prediction is too high."""
        return self.predicted / self.measured - 1 if self.predicted and self.measured else None

    @property
    def extrapolated(self) -> float | None:
        """The whole model's prediction, taken to be off by as much as this one is."""
        return None if self.whole is None or self.error is None else self.whole / (1 + self.error)


@dataclass(frozen=True)
class Check:
    row: Row
    whole: Row | None  # the prediction for all layers, where fewer were run

    @property
    def phase(self) -> str:
        return str(self.row.case.params.get("phase", ""))

    @property
    def time_s(self) -> Figure:
        whole = self.whole and self.whole.timed()
        return Figure(self.row.predicted_s, self.row.time_s, whole.time_s if whole else None)

    @property
    def memory_bytes(self) -> Figure:
        """The peak with what is held between steps, where the workload reports that."""
        row = self.row
        held_bytes = row.measurement.details.get("held_bytes") if row.measurement else None
        peak_bytes = held_bytes and held_bytes + row.peak_memory_bytes
        whole_bytes = self.whole.cost.footprint_bytes if self.whole else None
        return Figure(row.cost.footprint_bytes, peak_bytes, whole_bytes)

    def record(self) -> dict[str, Any]:
        row, time, memory = self.row, self.time_s, self.memory_bytes
        return {
            "phase": self.phase or None,
            "variant": row.variant,
            "status": row.status,
            "layers_run": row.case.params["layers"] or depth(row.case.params),
            "roofline_s": row.roofline_s,
            "predicted_s": time.predicted,
            "measured_s": time.measured,
            "error": row.error,
            "extrapolated_s": time.extrapolated,
            "predicted_peak_bytes": memory.measured and memory.predicted,
            "measured_peak_bytes": memory.measured,
            "peak_error": memory.error and abs(memory.error),
            "extrapolated_peak_bytes": memory.extrapolated,
            "contended": row.contended or None,
            "reason": row.reason,
        }


def beside_whole(rows: Sequence[Row], predict: Predict) -> list[Check]:
    def whole(row: Row) -> Row | None:
        params = row.case.params | {"layers": 0}
        if params == row.case.params:
            return None
        return predict([Point(row.experiment.name, params, (row.variant,), row.load)])[0]

    return [Check(row, whole(row)) for row in rows]
