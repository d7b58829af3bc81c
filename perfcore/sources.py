"""Where rows come from: a device in this machine, a shipped recording, or the model alone."""

import copy
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from perfcore.analysis.rows import Row, predicted_row
from perfcore.costmodel.card import Card, Ceilings
from perfcore.errors import InputError
from perfcore.experiments import ceilings as ceilings_experiment
from perfcore.experiments import registry
from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.spec import Case, no_terms
from perfcore.hardware import catalogue, local
from perfcore.hardware.catalogue import Datasheet
from perfcore.hardware.device import Device
from perfcore.results import calibrations, cards, recorded, store
from perfcore.results.calibrations import Calibration
from perfcore.results.database import NewerStoreError
from perfcore.results.export import provenance_of
from perfcore.results.types import Measurement, Point, Profile, ResultKey, result_key
from perfcore.runner import code_reader, trace_analysis
from perfcore.runner.queue import Job, Queue

_SUSTAINED_S = 2.2


class Source:
    """Predictions for a catalogued card. Subclasses add measurements."""

    kind = "predicted"

    def __init__(self, device: Device, sheet: Datasheet | None) -> None:
        self.device, self.sheet = device, sheet
        self._named: Calibration | None = None
        self._resolved: tuple[object, Card] | None = None  # with what it was resolved from

    def using(self, calibration: Calibration) -> Self:
        """The same measurements, predicted from this calibration and the datasheets alone."""
        other = copy.copy(self)
        other._named, other._resolved = calibration, None
        return other

    @property
    def gpu(self) -> str:
        """The catalogue's name for the device, where it has one."""
        return self.sheet.key if self.sheet else self.device.name if self.device.is_gpu else "cpu"

    @property
    def versions(self) -> Mapping[str, str]:
        return {}

    def measurements(self, experiment: str) -> Mapping[ResultKey, Measurement]:
        return {}

    def profiles(self, experiment: str) -> Mapping[ResultKey, Profile]:
        return {}

    def ceilings_point(self) -> Point:
        return CEILINGS.point(self.device)

    def _standard(self, results: Mapping[ResultKey, Measurement]) -> list[Measurement]:
        """Those results of the ceilings experiment that are at its default sizes."""
        point = self.ceilings_point()
        keys = (result_key(variant, point.params, point.load) for variant in point.variants)
        return [results[key] for key in keys if key in results]

    def _measured_ceilings(self) -> list[Measurement]:
        return []

    def _ceilings(self, measured: Sequence[Measurement]) -> Ceilings | None:
        """Measured on this device; else recorded on the same model; else its datasheet's."""
        usual = Ceilings.stated(self.sheet) if self.sheet else None
        if self.sheet and (recording := recorded.load(self.sheet.key, CEILINGS.name)):
            standard = self._standard(recording.measurements)
            usual = ceilings_experiment.from_measurements(standard, self.device, "recorded")
        own = ceilings_experiment.from_measurements(measured, self.device, "measured", usual)
        return own or usual

    def calibration(self) -> tuple[Calibration | None, tuple[str, ...]]:
        """The one named; else the card's own; else its model's; else a sibling's. And notes."""
        calibration, notes = self._named, []
        if calibration is None and self.kind == "live" and self.device.is_gpu:
            try:
                calibration = calibrations.own(self.device)
            except InputError as error:
                notes.append(f"This card's own is ignored: {error}.")
        if calibration is None and self.sheet:
            calibration = calibrations.for_model(self.sheet)
        return calibration, tuple(notes)

    def card(self) -> Card:
        """What predictions are made on. It is the same object until what it rests on changes."""
        measured, (calibration, notes) = self._measured_ceilings(), self.calibration()
        versions = self.versions if self.kind == "live" else {}
        inputs = (measured, calibration, notes, versions)
        if (resolved := self._resolved) and resolved[0] == inputs:
            return resolved[1]
        card = cards.with_ceilings(self.device, self.sheet, self._ceilings(measured))
        own_ceilings = card.ceilings is not None and card.ceilings.origin == "measured"
        if calibration:
            by_ceilings = own_ceilings and self._named is None
            card = cards.with_calibration(card, calibration, versions, by_ceilings=by_ceilings)
        elif self.sheet:
            card = cards.with_fit(card, by_ceilings=own_ceilings)
        failures = [m for m in measured if not m.time_s and m.status != "unsupported"]
        notes += (*card.notes, *map(ceilings_experiment.failure_note, failures))
        self._resolved = resolved = inputs, replace(card, notes=notes)
        return resolved[1]

    def _probes(self, experiment: str) -> Mapping[ResultKey, Measurement]:
        """What an experiment's own terms are priced from: here, or else the model's recording."""
        if registry.find(experiment).terms is no_terms:
            return {}
        if self.kind == "live":
            return self.measurements(experiment)
        recording = recorded.load(self.gpu, experiment)
        return recording.measurements if recording else {}

    def predict(self, points: Iterable[Point], *, to_measure: bool = False) -> list[Row]:
        """Rows without measurements: point by point, variants in the order given."""
        card, probes = self.card(), cache(self._probes)
        return [
            predicted_row(
                registry.find(point.experiment),
                Case(point.params, variant, self.device),
                point.load,
                card,
                measured_as="live" if self.kind == "live" else "recorded",
                probes=probes(point.experiment),
                live=to_measure,
            )
            for point in points
            for variant in point.variants
        ]

    def rows(self, points: Sequence[Point]) -> list[Row]:
        """Rows with whatever has been measured so far."""
        rows = self.predict(points, to_measure=self.kind == "live")
        names = {point.experiment for point in points}
        known = {name: (self.measurements(name), self.profiles(name)) for name in names}
        for row in rows:
            row.attach(*known[row.experiment.name])
        return rows

    def with_probes(self, rows: Sequence[Row]) -> list[Row]:
        """`rows`, after the probes that price their terms."""
        probes = {
            (point.variants, result_key(point.experiment, point.params, point.load)): point
            for row in rows
            if row.measurable
            for point in row.probes
        }
        return [*self.rows(list(probes.values())), *rows] if probes else list(rows)

    def measured_rows(self, experiment: str) -> list[Row]:
        """Every result of an experiment so far."""
        known = self.measurements(experiment).values()
        return self.rows([Point(experiment, m.params, (m.variant,), m.load) for m in known])

    def provenance(self, experiment: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        card = self.card()
        return {
            "experiment": experiment,
            "gpu": self.gpu,
            **provenance_of(self.kind, asdict(self.device), self.versions, settings),
            "ceilings": asdict(card.ceilings) if card.ceilings else None,
            "calibration": card.record(),
        }


class RecordedSource(Source):
    kind = "recorded"

    def __init__(self, gpu: str) -> None:
        recording = recorded.load(gpu, CEILINGS.name)
        assert recording is not None, "`recorded_gpus` lists only cards with recorded ceilings"
        super().__init__(recording.device, catalogue.by_key(gpu))
        self.date, self._versions = recording.date, recording.versions

    @property
    def versions(self) -> Mapping[str, str]:
        return self._versions

    def date_of(self, experiment: str) -> str:
        recording = recorded.load(self.gpu, experiment)
        return recording.date if recording else self.date

    def provenance(self, experiment: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Experiments were recorded on different cards of one model."""
        about = super().provenance(experiment, settings)
        if recording := recorded.load(self.gpu, experiment):
            about |= {"device": asdict(recording.device), "versions": dict(recording.versions)}
        return about

    def measurements(self, experiment: str) -> Mapping[ResultKey, Measurement]:
        recording = recorded.load(self.gpu, experiment)
        return recording.measurements if recording else {}

    def profiles(self, experiment: str) -> Mapping[ResultKey, Profile]:
        recording = recorded.load(self.gpu, experiment)
        return recording.profiles if recording else {}

    def accuracy_rows(self) -> list[tuple[str, Row]]:
        """The random cases that were recorded on this card, with today's predictions."""
        cases = recorded.accuracy_cases(self.gpu)
        rows = self.predict(Point(m.experiment, m.params, (m.variant,)) for _, m in cases)
        for row, (_, measurement) in zip(rows, cases, strict=True):
            row.attach({measurement.key: measurement}, {})
        return [(family, row) for (family, _), row in zip(cases, rows, strict=True)]


class LiveSource(Source):
    """A device in this machine. Get one from `live`, so that viewers share its workers."""

    kind = "live"

    def __init__(self, device: Device, results: store.Store) -> None:
        super().__init__(device, catalogue.identify(device))
        self.store = results
        self.queue = Queue(device, results)

    @property
    def versions(self) -> Mapping[str, str]:
        return local.versions(self.device)

    def _scope(self, experiment: str) -> store.Scope:
        versions = store.versions_key(self.versions)
        return store.Scope(experiment, registry.revision(experiment), self.device.uuid, versions)

    def measurements(self, experiment: str) -> Mapping[ResultKey, Measurement]:
        return self.store.measurements(self._scope(experiment))

    def profiles(self, experiment: str) -> Mapping[ResultKey, Profile]:
        return self.store.profiles(self._scope(experiment))

    def _measured_ceilings(self) -> list[Measurement]:
        return self._standard(self.measurements(CEILINGS.name))

    @property
    def has_ceilings(self) -> bool:
        """Whether they have been tried here. One that failed holds up nothing else."""
        return any(each.time_s for each in self._measured_ceilings())

    def lacking_ceilings(self) -> list[Row]:
        """Probes that have not run, or that failed or shared the device."""
        return [row for row in self.rows([self.ceilings_point()]) if row.needs_timing]

    def measure(
        self, viewer: str, rows: Sequence[Row], *, again: bool = False, profile: bool | None = None
    ) -> Job:
        """Queue what `rows` and their probes lack or, if `again`, all of them.

        A point that lacks one variant is timed whole, so that its variants are interleaved.
        """
        rows = self.with_probes(rows)
        stale = {_group_key(row) for row in rows if again or row.needs_timing}
        to_time = [row for row in rows if row.measurable and _group_key(row) in stale]
        to_profile = [row for row in rows if row.needs_profile and _group_key(row) not in stale]
        if (to_time or to_profile) and isinstance(problem := self.store.problem(), NewerStoreError):
            refused = self.queue.submit(viewer, [])
            refused.error = str(problem)
            return refused
        return self.queue.submit(viewer, _points(to_time), _points(to_profile), profile=profile)

    def probe(self, viewer: str, rows: Sequence[Row]) -> Job:
        """Time `rows` and store nothing, so that a disturbed run leaves no trace."""
        points = _points([row for row in rows if row.measurable])
        return self.queue.submit(viewer, points, profile=False, keep=False)

    def profile(self, viewer: str, rows: Sequence[Row]) -> Job:
        """Find which kernels `rows` run."""
        return self.queue.submit(viewer, [], _points(rows))

    def count(self, viewer: str, rows: Sequence[Row]) -> Job:
        """Read the hardware counters of `rows` with Nsight Compute."""
        return self.queue.count(viewer, _points(rows))


def attach_results(rows: Sequence[Row], job: Job) -> None:
    """Only this job's results: an earlier success must not stand in for a failure now."""
    attach_all(rows, list(job.results))


def attach_all(rows: Sequence[Row], results: Iterable[Measurement | Profile]) -> None:
    found: dict[tuple[str, type], dict[ResultKey, Any]] = defaultdict(dict)
    for result in results:
        found[result.experiment, type(result)][result.key] = result
    for row in rows:
        row.attach(found[row.experiment.name, Measurement], found[row.experiment.name, Profile])
        if row.measurable and row.measurement is None:
            row.status, row.reason = "failed", "the run stopped before this point"


def _point_key(row: Row) -> ResultKey:
    return result_key(row.experiment.name, row.case.params, row.load)


def _group_key(row: Row) -> tuple[ResultKey, bool]:
    """Variants that compile are timed apart from the others, and after them."""
    return _point_key(row), row.experiment.variant(row.variant).compiles


def _points(rows: Sequence[Row]) -> list[Point]:
    """Rows as points: variants at the same parameters are timed against each other."""
    groups: dict[object, dict[str, Row]] = {}
    for row in rows:
        groups.setdefault(_point_key(row), {})[row.variant] = row
    firsts = ((next(iter(group.values())), tuple(group)) for group in groups.values())
    return [Point(row.experiment.name, row.case.params, names, row.load) for row, names in firsts]


def measuring_time_s(row: Row) -> float:
    """Roughly how long timing a row takes on a warm worker."""
    call_s = row.predicted_s or 0
    # A short call is sampled nine times with long rests, a long one three times with short ones.
    timing_s = min(32 * call_s, 0.6 + 6 * call_s) + (_SUSTAINED_S if row.load == "sustained" else 0)
    return row.experiment.variant(row.variant).setup_s + timing_s


def predicted(gpu: str) -> Source:
    return _predicted(catalogue.by_key(gpu))


@cache
def _predicted(sheet: Datasheet) -> Source:
    return Source(sheet.as_device(), sheet)


_live: dict[Device, LiveSource] = {}
_stores: dict[Path, store.Store] = {}
_live_lock = threading.RLock()


def results() -> store.Store:
    """This process's store. Whatever is wrong with its file shows when it is used."""
    with _live_lock:
        if (path := store.default_path()) not in _stores:
            _stores[path] = store.Store(path, lazy=True)
        return _stores[path]


def live(device: Device) -> LiveSource:
    with _live_lock:
        if device not in _live:
            _live[device] = LiveSource(device, results())
        return _live[device]


def to_predict(gpu: str | None) -> Source:
    """The named card; by default this machine's, or else the usual one."""
    if gpu is None and local.gpus():
        usable = local.find()  # a card that this torch cannot use can still be predicted for
        return live(usable if usable.is_gpu else local.gpus()[0])
    return predicted(catalogue.DEFAULT_GPU if gpu is None else gpu)


def shut_down() -> None:
    """Stop every worker, and close the store."""
    trace_analysis.close_all()
    code_reader.close()
    with _live_lock:
        while _live:
            _live.popitem()[1].queue.close()
        while _stores:
            _stores.popitem()[1].close()
