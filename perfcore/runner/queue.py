"""The queue of one device: viewers take turns, point by point."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from perfcore.errors import PerfcoreError, first_line
from perfcore.experiments import registry
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.results.store import Store
from perfcore.results.types import Measurement, Point, Profile
from perfcore.runner.lock import device_lock
from perfcore.runner.process import Child, ChildDiedError

_TIMING, _PROFILING = "time_point", "profile_point"  # functions of perfcore.runner.worker
# One compile at a time needs no pool of processes, which would take seconds to start.
_WORKER_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_INTERPRET": "0"}


@dataclass
class Job:
    """One viewer's request. Kept results are in the store by the time they appear here."""

    waiting: dict[str, deque[Point]]
    total: int
    profile: bool | None = None  # whether a profile follows each timing; None as declared
    keep: bool = True  # whether its results go into the store
    done: int = 0
    stage: str = "waiting for its turn"
    results: list[Measurement | Profile] = field(default_factory=list)
    error: str | None = None
    cancelled: bool = False
    finished: threading.Event = field(default_factory=threading.Event)
    run_id: int | None = None

    @property
    def running(self) -> bool:
        return not self.finished.is_set()


class Queue:
    """Feeds a timing worker and, from first need, a profiling worker."""

    def __init__(self, device: Device, store: Store) -> None:
        self._device, self._store = device, store
        self._changed = threading.Condition()
        self._jobs: dict[str, Job] = {}  # unfinished, by viewer, in the order of their turns
        self._closed = self._warmed = False
        self._workers = {
            lane: Child("perfcore.runner.worker", _WORKER_ENVIRONMENT)
            for lane in (_TIMING, _PROFILING)
        }
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name=lane, daemon=True)
            for lane in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self,
        viewer: str,
        to_time: Sequence[Point],
        to_profile: Sequence[Point] = (),
        *,
        profile: bool | None = None,
        keep: bool = True,
    ) -> Job:
        """Replace the viewer's older request."""
        waiting = {_TIMING: deque(to_time), _PROFILING: deque(to_profile)}
        job = Job(waiting, len(to_time) + len(to_profile), profile, keep)
        with self._changed:
            self.cancel(viewer)
            if job.total:
                self._jobs[viewer] = job
                self._changed.notify_all()
            else:
                job.finished.set()
        return job

    def warm_up(self) -> None:
        """Start the timing worker now, so that the first request does not wait for it."""
        with self._changed:
            if not self._warmed:
                self._warmed = True
                # A point without variants makes the worker set up its device and nothing else.
                self.submit("warm-up", [Point("ceilings", {}, ())])

    def cancel(self, viewer: str) -> None:
        """Drop the waiting points. One that is already running finishes and is stored."""
        with self._changed:
            if job := self._jobs.get(viewer):
                job.cancelled = True
                self._finish(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for viewer in list(self._jobs):
                self.cancel(viewer)
            self._changed.notify_all()
        for worker, thread in zip(self._workers.values(), self._threads, strict=True):
            worker.kill()
            thread.join(timeout=2)

    def _finish(self, job: Job) -> None:
        self._jobs = {viewer: other for viewer, other in self._jobs.items() if other is not job}
        job.finished.set()

    def _next(self, lane: str) -> tuple[Job, Point] | None:
        with self._changed:
            while not self._closed:
                for viewer, job in self._jobs.items():
                    if job.waiting[lane]:
                        self._jobs[viewer] = self._jobs.pop(viewer)  # to the back of the line
                        return job, job.waiting[lane].popleft()
                self._changed.wait()
        return None

    def _serve(self, lane: str) -> None:
        while turn := self._next(lane):
            job, point = turn
            results: Sequence[Measurement | Profile] = ()
            try:
                results = self._run(lane, job, point)
                self._keep(job, point, results)
            except Exception as error:  # no worker, lock or store: further points would fail too
                job.error = str(error) if isinstance(error, PerfcoreError) else first_line(error)
            self._complete(job, point, results)
        self._workers[lane].stop()

    def _run(self, lane: str, job: Job, point: Point) -> Sequence[Measurement | Profile]:
        def report(stage: str) -> None:
            job.stage = stage

        worker = self._workers[lane]
        if not worker.running:
            report("starting the timing worker" if lane == _TIMING else "starting the profiler")
            worker.start()
        with device_lock(self._device.uuid, lambda: report("waiting for the device")):
            if not job.running:
                return []
            try:
                return list(worker.call(lane, point, self._device, on_stage=report))
            except ChildDiedError as error:
                return [] if self._closed else _failures(lane, point, f"{error}, while {job.stage}")

    def _keep(self, job: Job, point: Point, results: Sequence[Measurement | Profile]) -> None:
        if results and job.keep:
            job.run_id = job.run_id or self._store.start_run(
                self._device, local.versions(self._device)
            )
            self._store.add(job.run_id, registry.revision(point.experiment), results)

    def _complete(self, job: Job, point: Point, results: Sequence[Measurement | Profile]) -> None:
        timed = tuple(r.variant for r in results if isinstance(r, Measurement) and r.ok)
        declared = registry.find(point.experiment).profile
        with self._changed:
            job.results.extend(results)
            if timed and (declared if job.profile is None else job.profile):
                job.waiting[_PROFILING].append(replace(point, variants=timed))
                job.total += 1
                self._changed.notify_all()
            job.done += 1
            if job.error or job.done == job.total:
                self._finish(job)


def _failures(lane: str, point: Point, reason: str) -> Sequence[Measurement | Profile]:
    cases = [(point.experiment, variant, point.params) for variant in point.variants]
    if lane == _PROFILING:
        return [Profile(*case, reason=reason) for case in cases]
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return [Measurement(*case, point.load, "failed", reason, measured_at=now) for case in cases]
