"""The server's handle on one viewer's traces. Dropping it ends the process that holds them."""

import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfcore.errors import PerfcoreError
from perfcore.processes.child import Child
from perfcore.runner.uploads import readers

if TYPE_CHECKING:  # every command loads this module, and most need no NumPy
    from perfcore.traces.report import Report
    from perfcore.traces.timeline import Window

File = tuple[str, bytes | Path]  # its name, and its content or place

_MOST_KEPT_ANSWERS = 6
_open: "weakref.WeakSet[Analysis]" = weakref.WeakSet()


class Analysis:
    def __init__(self, files: Sequence[File]) -> None:
        self.names = [name for name, _ in files]
        self.share, self.stage = 0.0, "Waiting for other viewers' traces"
        self.labels: list[str] = []  # of the traces that were read
        self.errors: list[str] = []
        self._closed = False
        self._answers: dict[tuple[object, ...], Any] = {}
        self._child = Child("perfcore.runner.trace_worker")
        self._thread = ThreadPoolExecutor(max_workers=1)  # long-lived, as `Child` needs
        weakref.finalize(self, self._child.stop)
        _open.add(self)
        self.loading = self._thread.submit(self._load, list(files))

    def _advance(self, stage: str) -> None:
        share, self.stage = stage.split(" ", 1)
        self.share = float(share)
        if self._closed:
            self._child.kill()

    def _read(self, files: list[File], folder: Path) -> None:
        self.stage, places = "Starting", []
        for number, (name, content) in enumerate(files):
            places.append((name, content if isinstance(content, Path) else folder / str(number)))
            if isinstance(content, bytes):
                places[-1][1].write_bytes(content)
        labels, self.errors = self._child.call("load", places, on_stage=self._advance)
        if labels:
            self._ask("report", labels[0], None)
        self.labels = labels

    def _load(self, files: list[File]) -> None:
        try:
            with readers, tempfile.TemporaryDirectory(prefix="perfcore-") as folder:
                if not self._closed:
                    self._read(files, Path(folder))
        except OSError as error:
            self.errors = [f"the upload could not be stored for reading: {error.strerror}"]
        except PerfcoreError as error:
            self.errors = [f"the trace could not be read: {error}"]
        if self._closed or not self.labels:
            self._child.stop()

    def _ask(self, *request: Any) -> Any:
        if request not in self._answers:
            if not self._child.running:
                raise PerfcoreError("the process that held the trace has ended; open it again")
            self._answers[request] = self._child.call(*request)
        self._answers[request] = answer = self._answers.pop(request)
        while len(self._answers) > _MOST_KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer

    def report(self, label: str, gpu: str | None = None) -> "Report":
        report: Report = self._thread.submit(self._ask, "report", label, gpu).result()
        return report

    def window(self, label: str, start_s: float, end_s: float) -> "Window":
        window: Window = self._thread.submit(self._ask, "window", label, start_s, end_s).result()
        return window

    def close(self) -> None:
        self._closed = True
        self._child.kill()


def close_all() -> None:
    for analysis in list(_open):
        analysis.close()
