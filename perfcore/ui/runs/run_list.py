"""All runs as a table, and what can be done with the selected ones."""

import gzip
from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.errors import PerfcoreError
from perfcore.results import history, salvage
from perfcore.results.runs import MAX_ROWS, Run
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.messages import literal
from perfcore.ui.runs.shelf import Shelf, compare, unchoose

_OWN = ("stored", "imported")
_DONE, _FAILED = "runs.done", "runs.failed"
_GZIPPED_FROM_ROWS = 20_000  # so that the file stays within the limit on uploads
_MOST_NAMED = 8
_UNSCROLLED_ROWS = 11
_WHAT_RUNS_ARE = (
    "A stored run is what one command measured, or what this server measured up to a pause of "
    "half an hour. Naming a run ends it. A combined run is everything measured on one device with "
    "one set of library versions. Imported runs are for comparing, and never stand in for "
    "measurements of this machine."
)


def _reported(action: Callable[[], str]) -> None:
    try:
        st.session_state[_DONE] = action()
    except PerfcoreError as error:
        st.session_state[_FAILED] = str(error)


class _Actions:
    def __init__(self, shelf: Shelf, controls: Controls, chosen: Sequence[Run]) -> None:
        self._shelf, self._controls, self._chosen = shelf, controls, chosen
        self._one = chosen[0] if len(chosen) == 1 else None

    def compare(self) -> None:
        def go() -> None:
            newest_first = sorted(self._chosen, key=lambda run: run.started_at, reverse=True)
            compare(self._controls, *reversed(newest_first))
            self._controls.put("view", "compare")

        two = len(self._chosen) == 2
        st.button("Compare", type="primary", disabled=not two, on_click=go, help="Select two runs")

    def name(self) -> None:
        run = self._one if self._one and self._one.kind in _OWN else None

        def save(run: Run) -> str:
            named = history.rename(self._shelf.store, run.id, st.session_state[f"name {run.id}"])
            return f"Run {named.id} is named {named.name}."

        with st.popover("Name", disabled=run is None):
            if run:
                with st.form("name", border=False):
                    key = f"name {run.id}"
                    st.text_input("Name", run.name, max_chars=history.LONGEST_NAME, key=key)
                    st.form_submit_button("Save", on_click=_reported, args=(partial(save, run),))

    def export(self) -> None:
        with st.popover("Export", disabled=self._one is None):
            if (run := self._one) is None:
                return
            if run.size > MAX_ROWS:
                st.write(f"A run file holds up to {MAX_ROWS:,} rows. Export its runs one by one.")
                return
            packed = run.size >= _GZIPPED_FROM_ROWS

            def build(ending: str) -> bytes:
                data = self._shelf.load(run).exported(ending).encode(errors="replace")
                return gzip.compress(data, 1, mtime=0) if packed else data

            for ending, label in {"json": "JSON", "csv": "CSV", "md": "Markdown"}.items():
                name, data = f"run-{run.id}.{ending}{'.gz' * packed}", partial(build, ending)
                st.download_button(label, data, name, on_click="ignore", width="stretch")

    def _import(self, run: Run) -> str:
        kept = history.import_run(self._shelf.store, self._shelf.uploads[run.id])
        for name in "ab":
            if self._controls.values[name] == run.id:
                self._controls.put(name, kept.id)
        del self._shelf.uploads[run.id]
        return f"Imported as run {kept.id}, named {kept.name}."

    def uploads(self) -> None:
        chosen = [run for run in self._chosen if run.kind == "upload"]

        def keep() -> None:
            for run in chosen:
                if run.id in self._shelf.uploads:  # a second click finds it gone
                    _reported(partial(self._import, run))

        why = "Keep the selected uploads in the store, where every viewer sees them"
        if not self._shelf.uploads:
            why = "Open a run file in the sidebar first"
        st.button("Import", disabled=not chosen, on_click=keep, help=why)

    def delete(self) -> None:
        runs = [run for run in self._chosen if run.kind in _OWN]
        what = units.count(len(runs), "run")

        def confirmed() -> str:
            history.delete(self._shelf.store, runs)
            left = {run.id for run in history.in_store(self._shelf.store)}
            for run in self._shelf.runs.values():
                if run.kind in (*_OWN, "combined") and run.id not in left:
                    unchoose(self._controls, run)
            return f"Deleted {what}."

        with st.popover("Delete", disabled=not runs):
            if not runs:
                return
            more = [f"and {len(runs) - _MOST_NAMED:,} more"] * (len(runs) > _MOST_NAMED)
            st.text("\n".join([run.title for run in runs[:_MOST_NAMED]] + more))
            size = units.count(sum(run.size for run in runs), "measurement")
            st.write(f"This deletes {size} for every viewer, and cannot be undone.")
            st.button(f"Delete {what}", type="primary", on_click=_reported, args=(confirmed,))


def show(shelf: Shelf, controls: Controls) -> None:
    runs = list(shelf.runs.values())
    # A selection is by position, so it must not outlive the list that it was made in.
    listed = hash(tuple((run.id, run.name) for run in runs))
    bar = st.container(horizontal=True, vertical_alignment="center", key=f"actions {listed}")
    selected = st.dataframe(
        pd.DataFrame(map(Run.listed, runs)),
        height="content" if len(runs) <= _UNSCROLLED_ROWS else "auto",
        hide_index=True,
        column_config={"name": st.column_config.TextColumn(width=140)},
        on_select="rerun",
        selection_mode="multi-row",
        key=f"runs.table.{listed}",
    )
    chosen = [runs[index] for index in sorted(selected.selection.rows)]
    actions = _Actions(shelf, controls, chosen)
    with bar:
        for show_action in (actions.compare, actions.name, actions.export, actions.uploads):
            show_action()
        actions.delete()
        hint = f"{len(chosen):,} selected" if chosen else "Tick runs at the left of the table."
        with st.container(key="prose-done"):
            st.text(st.session_state.pop(_DONE, hint))
    if failure := st.session_state.pop(_FAILED, None):
        st.error(literal(failure))
    st.caption(_WHAT_RUNS_ARE)
    if aside := salvage.set_aside_files(shelf.store.path):
        names = ", ".join(literal(path.name) for path in aside)
        st.caption(f"Set aside as damaged, in the store's folder: {names}")
