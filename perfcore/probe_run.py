"""Timing that all viewers share and that leaves nothing in the store: a calibration or a check."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from perfcore.analysis.rows import Row
from perfcore.errors import PerfcoreError, failure_text
from perfcore.runner.queue import Job, Queue
from perfcore.sources import LiveSource, attach_results

CANCELLED = "it was cancelled"

_POLL_S = 0.25
_runs: dict[tuple[type, Queue], Any] = {}
_lock = threading.Lock()


class ProbeRun(ABC):
    """It goes on in a thread of its own, whether or not anyone watches."""

    viewer: ClassVar[str]  # its own place in the queue, so that no slider replaces it

    def __init__(self, source: LiveSource) -> None:
        """This starts the thread, so a subclass calls it last."""
        self._source, self._started_s = source, time.monotonic()
        self._job: Job | None = None
        self._stop_reason: str | None = None
        self.failure: str | None = None  # why it did not reach its end
        self.finished = threading.Event()
        threading.Thread(target=self._serve, name=self.viewer, daemon=True).start()

    @classmethod
    def latest(cls, source: LiveSource) -> Self | None:
        return _runs.get((cls, source.queue))

    @classmethod
    def start(cls, source: LiveSource) -> Self:
        """A new run, or the one that is under way."""
        with _lock:
            if (run := cls.latest(source)) is None or run.finished.is_set():
                run = _runs[cls, source.queue] = cls(source)
            return run

    @property
    @abstractmethod
    def progress(self) -> tuple[float, str]:
        """The share that is done, and the stage. What follows a colon there is detail."""

    @abstractmethod
    def _work(self) -> None: ...

    def _conclude(self) -> None:  # noqa: B027
        """After the work, however that has ended."""

    @property
    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._started_s, 1)

    def cancel(self, reason: str = CANCELLED) -> None:
        self._stop_reason = self._stop_reason or reason
        self._source.queue.cancel(self.viewer)

    def _time(self, rows: Sequence[Row], meanwhile: Callable[[], None] = lambda: None) -> Job:
        """Give `rows` their measurements, or raise if the run is cancelled or the queue fails."""
        self._job = job = self._source.probe(self.viewer, rows)
        if self._stop_reason:
            self.cancel()
        while not job.finished.wait(_POLL_S):
            meanwhile()
        if job.error or job.cancelled:
            raise PerfcoreError(job.error or self._stop_reason or CANCELLED)
        attach_results(rows, job)
        return job

    def _serve(self) -> None:
        try:
            self._work()
        except Exception as error:
            self.failure = failure_text(error)
        try:
            self._conclude()
        finally:
            self.finished.set()
