"""Measuring the steps of a user's model, through the queue and the store like any experiment's."""

from collections.abc import Sequence
from dataclasses import replace

from perfcore import units
from perfcore.analysis.rows import LONGEST_CALL_S
from perfcore.modules.results import ModelRow
from perfcore.plugins.model_file import ModelFile
from perfcore.results.types import Measurement, Profile, result_key
from perfcore.runner.queue import Job
from perfcore.sources import LiveSource


def refusal(row: ModelRow) -> tuple[str, str] | None:
    """The status and reason of a step that is not sent to the device."""
    device = row.card.device
    if not row.fits:
        needed, room = units.size(row.predicted_memory_bytes), units.size(device.capacity_bytes)
        return "out_of_memory", f"it would need {needed}, and {room} can be used"
    if row.predicted_s > (limit_s := LONGEST_CALL_S[device.kind]):
        took, limit = units.duration(row.predicted_s), units.duration(limit_s)
        return "unsupported", f"a step would take about {took}, and the limit here is {limit}"
    return None


def measure(
    source: LiveSource,
    viewer: str,
    model: ModelFile,
    rows: Sequence[ModelRow],
    *,
    again: bool = False,
    profile: bool = True,
) -> Job:
    """Queue what `rows` lack or, if `again`, all of them."""
    points = [model.point(row.params, row.setup) for row in rows if not refusal(row)]
    planned = source.rows(points)
    if not profile:  # or a step that is timed already would be profiled now
        planned = [
            replace(each, experiment=replace(each.experiment, profile=None)) for each in planned
        ]
    return source.measure(viewer, planned, again=again, profile=profile)


def attach(
    source: LiveSource, model: ModelFile, rows: Sequence[ModelRow], job: Job | None = None
) -> None:
    """Give each row its results: from the store, or only those of `job`."""
    name = model.experiment.name
    if job:
        measurements = {each.key: each for each in job.results if isinstance(each, Measurement)}
        profiles = {each.key: each for each in job.results if isinstance(each, Profile)}
    else:
        measurements, profiles = dict(source.measurements(name)), dict(source.profiles(name))
    for row in rows:
        point = model.point(row.params, row.setup)
        (variant,) = point.variants
        row.measurement = measurements.get(result_key(variant, point.params, point.load))
        row.profile = profiles.get(result_key(variant, point.params))
        if row.measurement is None and (why := refusal(row)):
            row.measurement = Measurement(name, variant, point.params, point.load, *why)
