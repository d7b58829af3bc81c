"""The runs that one viewer can see: the store's, the recordings, and their own uploads."""

from dataclasses import dataclass, replace

import streamlit as st
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx

from perfcore import sources
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.experiments.spec import Param
from perfcore.results import history, run_documents, run_files
from perfcore.results.database import StoreError
from perfcore.results.runs import Contents, Run
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.shell import literal

_MOST_UPLOADS = 6
_UPLOADS, _UPLOADED, _ERRORS = "runs.uploads", "runs.uploaded", "runs.errors"
_UPLOAD_HELP = (
    "What `perfcore run --out` or Export wrote: JSON, CSV or Markdown, gzipped or not. "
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


def complain(error: PerfcoreError) -> None:
    """From a callback, for the top of the next page."""
    st.session_state.setdefault(_ERRORS, []).append(str(error))


def show_errors() -> None:
    with st.container():
        for text in st.session_state.pop(_ERRORS, []):
            st.error(literal(text))


class Shelf:
    def __init__(self) -> None:
        self.store = sources.results()
        self.uploads: dict[str, Contents] = st.session_state.setdefault(_UPLOADS, {})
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

    def _take(self, controls: Controls, key: str) -> None:
        state, context, taken = st.session_state, get_script_run_ctx(), []
        for upload in state[key]:
            state[_UPLOADED] = state.get(_UPLOADED, 0) + 1  # a new key empties the box
            try:
                if len(self.uploads) >= _MOST_UPLOADS:
                    raise InputError(
                        f"{upload.name} was not opened, as {_MOST_UPLOADS} uploads are; "
                        "import or close some under All runs"
                    )
                contents = run_files.parse(upload.getvalue(), upload.name)
                taken.append(replace(contents.run, id=f"upload-{state[_UPLOADED]}", kind="upload"))
                self.uploads[taken[-1].id] = replace(contents, run=taken[-1])
            except PerfcoreError as error:
                complain(error)
            if context and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
                context.uploaded_file_mgr.remove_file(context.session_id, upload.file_id)
        if taken:  # the last two uploads, the older run as the baseline
            *baseline, judged = [contents.run for contents in self.uploads.values()][-2:]
            if baseline:
                compare(controls, *sorted((*baseline, judged), key=lambda run: run.started_at))
            else:
                controls.put("b", judged.id)

    def uploader(self, controls: Controls) -> None:
        key = f"runs.upload.{st.session_state.get(_UPLOADED, 0)}"
        st.sidebar.file_uploader(
            "Open run files",
            accept_multiple_files=True,
            key=key,
            help=_UPLOAD_HELP,
            max_upload_size=run_documents.MAX_BYTES // 10**6,
            on_change=self._take,
            args=(controls, key),
        )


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
