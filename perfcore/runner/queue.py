"""The queue of one device: viewers take turns, point by point."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from perfcore import units
from perfcore.errors import InputError, failure_text
from perfcore.experiments import registry
from perfcore.hardware import local, modes
from perfcore.hardware.device import Device
from perfcore.processes import time_limits
from perfcore.processes.child import Child, ChildDiedError
from perfcore.results.store import Store
from perfcore.results.types import Measurement, Point, Profile
from perfcore.runner import limits
from perfcore.runner.faults import Attempt
from perfcore.runner.lock import device_lock, processes_ahead
from perfcore.runner.turns import (
    COUNTING,
    PROFILING,
    TIMING,
    WARM_UP,
    Job,
    RoundRobin,
    Turn,
    place_text,
)

__all__ = ["Job", "Queue"]

Results = Sequence[Measurement | Profile]

_WORKER = "perfcore.runner.worker"
_UNWANTED_S = 10.0  # about what a new worker takes to start, so a shorter point is left to finish
_GRACE_S = 2.0  # for the worker's own clock to end a point, before its parent does


def _compiled_apart(points: Sequence[Point]) -> tuple[list[Point], list[Point]]:
    """The points without their variants that compile for each shape, and with those alone."""
    quick, compiled = [], []
    for point in points:
        names: tuple[str, ...] = ()
        with suppress(InputError):  # an undeclared point fails in its turn
            declared = registry.find(point.experiment)
            names = tuple(name for name in point.variants if declared.variant(name).compiles)
        rest = tuple(name for name in point.variants if name not in names)
        quick += [replace(point, variants=rest)] if rest or not names else []
        compiled += [replace(point, variants=names)] if names else []
    return quick, compiled


class Queue:
    """Feeds a timing worker and, from first need, a profiling worker.

    Each has a thread. Nsight Compute shares the profiler's. On a card that admits one process only,
    one thread runs them all in turn.
    """

    def __init__(self, device: Device, store: Store) -> None:
        self._device, self._store = device, store
        self._idle_s = time_limits.idle_s()
        time_limits.point_s()  # refuse a bad setting now
        self._changed, self._line = threading.Condition(), RoundRobin()
        self._closed = self._warmed = False
        self._workers = {lane: Child(_WORKER) for lane in (TIMING, PROFILING)}
        self._workers[COUNTING] = Child("perfcore.runner.counting")
        self._exclusive = modes.read(device).one_process_only
        self._holder: tuple[str, bool] | None = None  # the last turn's lane, and if ranks ran it
        shifts = [(*self._workers,)] if self._exclusive else [(TIMING,), (PROFILING, COUNTING)]
        self._threads = [
            threading.Thread(target=self._serve, args=(lanes,), name=lanes[0], daemon=True)
            for lanes in shifts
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
        """Replace the viewer's older request. A point that is running finishes and is stored.

        Variants that compile are timed last, so that a chart fills without waiting for them. Where
        nothing is kept there is no chart, and a point's variants stay together.
        """
        quick, compiled = _compiled_apart(to_time) if keep else (list(to_time), [])
        waiting = {TIMING: deque([*quick, *compiled]), PROFILING: deque(to_profile)}
        job = Job(waiting, sum(map(len, waiting.values())), profile, keep, len(compiled))
        return self._put(viewer, job)

    def count(self, viewer: str, points: Sequence[Point]) -> Job:
        """Read hardware counters. That takes long, so each variant is a turn of its own."""
        alone = deque(replace(p, variants=(name,)) for p in points for name in p.variants)
        waiting = {TIMING: deque[Point](), COUNTING: alone}
        return self._put(viewer, Job(waiting, len(alone), counts=True))

    def _put(self, viewer: str, job: Job) -> Job:
        with self._changed:
            self._line.put(viewer, job)
            if self._closed:
                self._line.cancel(viewer)
            self._changed.notify_all()
        return job

    def warm_up(self) -> None:
        """Start the timing worker now, so that the next request does not wait for it."""
        with self._changed:
            if not self._warmed:
                self._warmed = True
                # A point without variants makes the worker set up its device and nothing else.
                self.submit(WARM_UP, [Point("ceilings", {}, ())])

    def cancel(self, viewer: str) -> None:
        """Drop the waiting points. One that is running finishes, unless it is a long one."""
        with self._changed:
            self._line.cancel(viewer)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for viewer in list(self._line.jobs):
                self._line.cancel(viewer)
            self._changed.notify_all()
        for worker in self._workers.values():
            worker.kill()
        for thread in self._threads:
            thread.join(timeout=2)

    def _next(self, lanes: Sequence[str]) -> Turn | None:
        """Wait for a turn. An idle worker is ended, as nothing less frees its CUDA context."""
        idle_at_s = time.monotonic() + self._idle_s
        while True:
            with self._changed:
                if self._closed:
                    return None
                if turn := next(filter(None, map(self._line.start_turn, lanes)), None):
                    return turn
                if (left_s := idle_at_s - time.monotonic()) > 0:
                    self._changed.wait(left_s)
                    continue
                self._warmed &= TIMING not in lanes
            self._stop(lanes)
            idle_at_s = time.monotonic() + self._idle_s

    def _stop(self, lanes: Iterable[str]) -> None:
        for lane in lanes:
            self._workers[lane].stop()

    def _serve(self, lanes: Sequence[str]) -> None:
        while turn := self._next(lanes):
            lane, job, point = turn.lane, turn.job, turn.point
            results: Results = ()
            try:
                results = self._run(lane, job, point)
                self._keep(job, point, results)
            except Exception as error:  # no worker, lock or store: further points would fail too
                job.error = failure_text(error)
            self._complete(lane, job, point, results)
            del turn, job, results  # an idle thread should not hold a job's traces
        self._stop(lanes)

    def _hold_up(self, lane: str, job: Job, reason: str, ahead: int = 0) -> None:
        with self._changed:
            job.ahead, job.stage = ahead, place_text(ahead, reason) if ahead else reason
            self._line.hold_up(lane, reason)

    def _run(self, lane: str, job: Job, point: Point) -> Results:
        def wait_behind() -> None:
            pids = processes_ahead(self._device.uuid)
            reason = f"behind process {pids[0]}" if pids else "waiting for the device"
            self._hold_up(lane, job, reason, len(pids))

        worker, limit_s = self._workers[lane], limits.point_s(point)
        holder = lane, registry.find(point.experiment).distributed
        if self._exclusive and holder != self._holder:
            self._stop(self._workers)  # nothing less than its end frees a process's context
        self._holder = holder
        if not worker.running:
            name = "timing worker" if lane == TIMING else "profiler"
            self._hold_up(lane, job, f"starting the {name}")
            worker.start()
        with device_lock(self._device.uuid, wait_behind):
            self._hold_up(lane, job, "")
            job.stage = "starting"
            return self._attempt(lane, job, point, limit_s) if job.running else []

    def _attempt(self, lane: str, job: Job, point: Point, limit_s: float) -> Results:
        worker, attempt = self._workers[lane], Attempt(lane, point, limit_s)
        most_bytes = limits.HOST_SHARE * local.cpu().memory_bytes

        def report(stage: str) -> None:
            attempt.note(stage)
            job.stage = stage

        def why_stop() -> str | None:
            with self._changed:
                self._line.drop_absent()
                job.abandoned |= not job.is_watched()
            if job.abandoned and attempt.elapsed_s > _UNWANTED_S:
                return "nobody is waiting for it"
            if worker.memory_bytes > most_bytes:
                return f"the worker was stopped for using over {units.size(most_bytes)} of the host"
            return None

        try:
            return list(
                worker.call(
                    lane,
                    point,
                    self._device,
                    on_stage=report,
                    why_stop=why_stop,
                    silence_s=limit_s + _GRACE_S,
                )
            )
        except ChildDiedError as death:
            if self._closed or job.abandoned:
                return []
            reason, retries = attempt.reason(death), attempt.retries()
        with self._changed:  # as turns of their own, so that nobody waits for them all
            job.waiting[lane].extendleft(reversed(retries))
            job.total += len(retries)
        if not (failures := attempt.failures(reason)) and retries:
            job.notices.append(f"{reason}, so that point's variants ran again one by one")
        return failures

    def _keep(self, job: Job, point: Point, results: Results) -> None:
        if results and job.keep:
            revision = registry.revision(point.experiment)
            self._store.add(self._device, local.versions(self._device), revision, results)

    def _complete(self, lane: str, job: Job, point: Point, results: Results) -> None:
        timed = tuple(r.variant for r in results if isinstance(r, Measurement) and r.ok)
        with self._changed:
            job.results.extend(results)
            if timed and (
                registry.find(point.experiment).profile if job.profile is None else job.profile
            ):
                job.waiting[PROFILING].append(replace(point, variants=timed))
                job.total += 1
            job.done += 1
            if job.error or job.done == job.total:
                self._line.finish(job)
            # A job that was replaced while it waited for the device has not had its turn.
            self._line.end_turn(lane, used=bool(results) or not job.cancelled)
            self._changed.notify_all()  # profiles may have been waiting for this timing
