"""The runs that one viewer can see: the store's, the recordings, and their own uploads."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import streamlit as st

from perfcore import sources
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.experiments.spec import Param
from perfcore.results import history
from perfcore.results.database import StoreError
from perfcore.results.runs import MAX_ROWS, Contents, Run
from perfcore.runner.uploads import read_run
from perfcore.ui.frame import uploads
from perfcore.ui.frame.controls import Controls

_MOST_UPLOADS = 6
_MOST_UPLOADED_ROWS = 2 * MAX_ROWS  # that one viewer has open
_LARGEST_UPLOAD_BYTES = 200_000_000
_UPLOADS, _DIGESTS = "runs.uploads", "runs.digests"
_UPLOAD_HELP = (
    "What `perfcore run --out` or a run's Export wrote: JSON, CSV or Markdown, gzipped or not. "
    "Only you see an upload, until you import it under All runs."
)


@dataclass(frozen=True)
class Pick(Param):
    """One of `choices`, which are lower case and come and go with the runs."""

    strict: bool = True  # otherwise one that has gone is replaced by the default

    def parse(self, value: object) -> str:
        if (choice := str(value).strip().lower()) in self.choices:
            return choice
        if self.strict:
            raise InputError(f"there is no run {quoted(value)} here")
        return str(self.default)


class Shelf:
    def __init__(self) -> None:
        self.store = sources.results()
        self.uploads: dict[str, Contents] = st.session_state.setdefault(_UPLOADS, {})
        self._digests: dict[str, str] = st.session_state.setdefault(_DIGESTS, {})
        self.problem: str | None = None
        try:
            stored = history.in_store(self.store)
        except StoreError as error:
            stored, self.problem = [], str(error)
        uploaded = [contents.run for contents in reversed(self.uploads.values())]
        stored.sort(key=lambda run: run.kind != "combined")
        self.runs = {run.id: run for run in (*uploaded, *history.recordings(), *stored)}

    def load(self, run: Run) -> Contents:
        return self.uploads.get(run.id) or history.load(self.store, run.id)

    def identity(self, run: Run) -> str:
        """Equal for two viewers only if the run holds the same rows for both."""
        return repr((self._digests.get(run.id) or self.store.path, run))

    def choose(self, controls: Controls) -> tuple[Run, Run]:
        """The defaults are the recordings, so that a link means the same when the store grows."""
        labels = {key: _label(run) for key, run in self.runs.items()}
        first, *_, last = history.recordings()
        picks = (
            Pick("a", "A, the baseline", first.id, "The run from before", choices=(*labels,)),
            Pick("b", "B", last.id, "The run that is judged against A", choices=(*labels,)),
        )
        a, b = (self.runs[controls.choice(pick, labels, menu=True)] for pick in picks)
        st.sidebar.button("Swap A and B", size="small", on_click=compare, args=(controls, b, a))
        return a, b

    def _open(self, name: str, data: bytes) -> None:
        advice = "import or remove some first"
        if len(self.uploads) >= _MOST_UPLOADS:
            raise InputError(f"{name} was not opened, as {_MOST_UPLOADS} uploads are; {advice}")
        contents = read_run(data, name)
        if sum(each.run.size for each in (contents, *self.uploads.values())) > _MOST_UPLOADED_ROWS:
            raise InputError(f"with {name}, over {_MOST_UPLOADED_ROWS:,} rows are open; {advice}")
        run = replace(contents.run, id=f"upload-{len(self._digests) + 1}", kind="upload")
        self.uploads[run.id] = replace(contents, run=run)
        self._digests[run.id] = hashlib.sha256(data).hexdigest()

    def _take(self, controls: Controls, files: list[uploads.File]) -> None:
        before = len(self.uploads)
        for name, data in files:
            try:
                self._open(name, data)
            except PerfcoreError as error:
                uploads.refuse("runs", error)
        if len(self.uploads) > before:  # the last two uploads, the older run as the baseline
            *baseline, judged = [contents.run for contents in self.uploads.values()][-2:]
            if baseline:
                compare(controls, *sorted((*baseline, judged), key=lambda run: run.started_at))
            else:
                controls.put("b", judged.id)

    def _remove(self, controls: Controls, run: Run) -> None:
        self.uploads.pop(run.id, None)
        unchoose(controls, run)

    def uploader(self, controls: Controls) -> None:
        uploads.box(
            "runs",
            "Open run files",
            partial(self._take, controls),
            limit_bytes=_LARGEST_UPLOAD_BYTES,
            several=True,
            help=_UPLOAD_HELP,
        )
        runs = [contents.run for contents in self.uploads.values()]
        uploads.held("runs", {_label(run): partial(self._remove, controls, run) for run in runs})


def unchoose(controls: Controls, run: Run) -> None:
    for name in "ab":
        controls.unset(name, run.id)


def compare(controls: Controls, a: Run, b: Run) -> None:
    controls.put("a", a.id)
    controls.put("b", b.id)


def _label(run: Run) -> str:
    if run.kind == "combined":
        return f"{run.id}: {run.device_name}, torch {run.versions.get('torch')}"
    if run.kind == "upload":
        return f"{run.name} ({run.id})"
    if run.kind == "stored" and not run.name:
        return f"run {run.id}, {run.when[5:]}: {', '.join(run.counts)}"
    return run.title
