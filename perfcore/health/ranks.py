"""A check on every rank of a torchrun job, gathered through the job's own key-value store.

Each rank posts its evidence as it grows, so one that dies or hangs loses only its last point.
No rank waits for another without a deadline.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from perfcore.errors import PerfcoreError
from perfcore.health import report
from perfcore.health.evidence import Evidence
from perfcore.health.run import Run
from perfcore.processes.child import Child

_POLL_S = 0.25
# After the deadline rank 0 waits one step for late results, the others two steps for rank 0,
# and nobody more than three for the store.
_STEP_S = 3.0
# When a rank dies, torchrun sends the others SIGTERM, and kills them 30 s later.
_GRACE_S = 15.0


@dataclass(frozen=True)
class _Post:
    final: bool
    evidence: Evidence | None
    failure: str | None = None  # why there is none


class TorchrunRank:
    """This process's part in the job."""

    def __init__(self, timeout_s: float) -> None:
        self.number, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.alone = False  # the store was lost, so a report from here holds no other rank
        self._deadline = time.monotonic() + timeout_s
        self._why_late = f"the time limit of {timeout_s:.0f} s passed"
        self._store = Child("perfcore.runner.rank_store")
        self._left = threading.Event()
        self._posts: dict[int, _Post] = {}

    def hurry(self, interrupted: bool) -> None:
        """Bring the deadline forward. Safe in a signal handler."""
        deadline = time.monotonic() + (0 if interrupted else _GRACE_S)
        if deadline < self._deadline:
            self._deadline = deadline
            self._why_late = "it was interrupted" if interrupted else "torchrun ended the job"

    def _past(self, steps: int) -> bool:
        return time.monotonic() > self._deadline + steps * _STEP_S

    def _watch(self, run: Run | None) -> None:
        """Keep the deadlines even while a call to the store hangs."""
        while not self._left.wait(_POLL_S):
            if run and self._past(0):
                run.cancel(self._why_late)
            if self._past(3):
                self._store.kill()

    def _share(self, run: Run | None, failure: str | None) -> None:
        sent = None
        while not (sent and sent.final):
            final = run is None or run.finished.wait(_POLL_S)
            if (post := _Post(final, run.evidence if run else None, failure)) != sent:
                self._store.call("put", f"rank {self.number}", msgspec.json.encode(post))
                sent = post

    def _read(self) -> bool:
        """Whether every rank has had its last word."""
        waiting = [n for n in range(self.size) if not (n in self._posts and self._posts[n].final)]
        posted = self._store.call("get", [f"rank {n}" for n in waiting])
        for rank, data in zip(waiting, posted, strict=True):
            if data is not None:
                self._posts[rank] = msgspec.json.decode(data, type=_Post)
        return len(self._posts) == self.size and all(post.final for post in self._posts.values())

    def _gather(self) -> bool:
        """Whether this rank writes the report: rank 0 or, if that is lost, the first to notice."""
        if self.number == 0:
            while not self._read() and not self._past(1):
                time.sleep(_POLL_S)
            self._store.call("add", "writers", 1)
            return True
        while not self._store.call("add", "writers", 0) and not self._past(2):
            time.sleep(_POLL_S)
        if writes := self._store.call("add", "writers", 1) == 1:
            self._read()
        return bool(writes)

    def _linger(self) -> None:
        """The store may end with rank 0, so the ranks that wait must see first that it writes."""
        waiting = sum(post.final for post in self._posts.values())
        until = time.monotonic() + _STEP_S
        while self._store.call("add", "writers", 0) < waiting and time.monotonic() < until:
            time.sleep(_POLL_S)

    def _report(self, silence: str) -> report.Report:
        posts = [self._posts.get(rank) or _Post(False, None, silence) for rank in range(self.size)]
        lost = {rank: str(post.failure) for rank, post in enumerate(posts) if not post.evidence}
        return report.merged([post.evidence for post in posts if post.evidence], lost)

    def check(self, start: Callable[[], Run]) -> report.Report | None:
        """The merged report, on the one rank that is to write it.

        A rank that cannot start says so and stays, as an exit would make torchrun end the others.
        """
        run, failure = None, None
        try:
            run = start()
        except PerfcoreError as error:
            failure = str(error)
        threading.Thread(target=self._watch, args=(run,), daemon=True).start()
        writes = False
        try:
            self._share(run, failure)
            if writes := self._gather():
                self._linger()
        except PerfcoreError as error:
            if not writes:
                self.alone = self.number != 0
                if run:
                    run.finished.wait()
                self._posts[self.number] = _Post(True, run.evidence if run else None, failure)
                return self._report(f"torchrun's store could not be reached ({error})")
        finally:
            self._left.set()
            self._store.stop()
        return self._report(f"it sent nothing before {self._why_late}") if writes else None
