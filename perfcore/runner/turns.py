"""Whose turn it is. Nothing here is thread-safe: the queue holds its lock."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from perfcore.results.types import Measurement, Point, Profile

TIMING, PROFILING = "time_point", "profile_point"  # the lanes: functions of perfcore.runner.worker
COUNTING = "count_point"  # and one of perfcore.runner.counting
WARM_UP = "warm-up"  # a viewer who is not counted in anyone's place


@dataclass
class Job:
    """One viewer's request. Kept results are in the store by the time they appear here."""

    waiting: dict[str, deque[Point]]
    total: int
    profile: bool | None = None  # whether a profile follows each timing; None as declared
    keep: bool = True  # whether its results go into the store
    compiled_points: int = 0  # how many of the timings, the last ones, are of variants that compile
    counts: bool = False  # whether it reads hardware counters
    done: int = 0
    stage: str = "waiting for its turn"
    ahead: int = 0  # viewers or programs that get the device first
    results: list[Measurement | Profile] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # faults that cost no result
    error: str | None = None
    cancelled: bool = False
    abandoned: bool = False  # cancelled with nothing in its place, so a long point may be cut short
    is_watched: Callable[[], bool] = lambda: True  # false once its viewer has left
    viewer_left: bool = False
    finished: threading.Event = field(default_factory=threading.Event)

    @property
    def running(self) -> bool:
        return not self.finished.is_set()

    @property
    def only_compiled_left(self) -> bool:
        """Whether every waiting timing is of variants that compile."""
        return len(self.waiting[TIMING]) <= self.compiled_points


@dataclass
class Turn:
    lane: str
    viewer: str
    job: Job
    point: Point
    holdup: str = ""  # why the whole line stands still


def place_text(ahead: int, holdup: str = "") -> str:
    return f"number {ahead + 1} in the queue" + (f", {holdup}" if holdup else "")


class RoundRobin:
    """Viewers with unfinished jobs. Each goes to the back when a turn of theirs ends."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self._turns: dict[str, Turn] = {}  # under way, by lane

    def put(self, viewer: str, job: Job) -> None:
        """A newer job keeps the older one's place, or a restless viewer would never be served."""
        if older := self.jobs.get(viewer):
            older.cancelled = True
            older.finished.set()
        self.jobs[viewer] = job
        if not job.total:
            self.finish(job)
        self._number()

    def cancel(self, viewer: str) -> None:
        for turn in self._turns.values():
            if turn.viewer == viewer:
                turn.job.abandoned = True
        if job := self.jobs.get(viewer):
            job.cancelled = True
            self.finish(job)

    def finish(self, job: Job) -> None:
        self.jobs = {viewer: other for viewer, other in self.jobs.items() if other is not job}
        job.finished.set()
        self._number()

    def drop_absent(self) -> None:
        for viewer, job in list(self.jobs.items()):
            if not job.is_watched():
                job.viewer_left = True
                self.cancel(viewer)

    def start_turn(self, lane: str) -> Turn | None:
        self.drop_absent()
        for viewer, job in self.jobs.items():
            # A profile holds the device many times longer than a timing, so the chart comes first.
            if job.waiting.get(lane) and (lane == TIMING or job.only_compiled_left):
                self._turns[lane] = Turn(lane, viewer, job, job.waiting[lane].popleft())
                job.ahead, job.stage = 0, "starting"
                self._number()
                return self._turns[lane]
        return None

    def hold_up(self, lane: str, reason: str) -> None:
        self._turns[lane].holdup = reason
        self._number()

    def end_turn(self, lane: str, *, used: bool = True) -> None:
        viewer = self._turns.pop(lane).viewer
        if used and viewer in self.jobs:
            self.jobs[viewer] = self.jobs.pop(viewer)
        self._number()

    def _number(self) -> None:
        for lane in (COUNTING, PROFILING, TIMING):  # a job in several is told its place for timing
            turn = self._turns.get(lane)
            order = [viewer for viewer, job in self.jobs.items() if job.waiting.get(lane)]
            if turn:  # its viewer has the device now, and will then be last
                others = [viewer for viewer in order if viewer != turn.viewer]
                order = [turn.viewer, *others, *([turn.viewer] if turn.viewer in order else [])]
            holdup, seen = turn.holdup if turn else "", set[str]()
            for viewer in order:
                job = self.jobs.get(viewer)
                if (
                    job
                    and job.waiting.get(lane)
                    and all(job is not t.job for t in self._turns.values())
                ):
                    job.ahead = ahead = len(seen - {viewer, WARM_UP})
                    alone = holdup or "waiting for its turn"
                    job.stage = place_text(ahead, holdup) if ahead else alone
                seen.add(viewer)
