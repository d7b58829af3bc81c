"""One viewer's jobs on a live device: what starts by itself, progress, and the buttons."""

import time
import uuid
from collections.abc import Sequence

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.terms import unprobed
from perfcore.results.types import Measurement, Params, Point
from perfcore.runner.queue import Job
from perfcore.sources import LiveSource, measuring_time_s
from perfcore.ui.frame.messages import literal
from perfcore.ui.streamlit_compat import DeltaGenerator, connection_check

# What starts without a click: the selected point, then quick sweep points up to a budget.
_AUTO_FOCUS_S = 5.0
_AUTO_ROW_S = 1.5
_AUTO_TOTAL_S = 12.0
_AUTO_COMPILED_TOTAL_S = 20.0  # on a GPU, apart: the queue takes these last
_AUTO_MEMORY_SHARE = 0.25  # of the device, which others may be using
_FIRST_RESULT_S = 0.6  # how long a run waits for the selected point, before polls take over
_GLANCE_S = 0.01


def _cheap(rows: Sequence[Row], focus: Params) -> list[Row]:
    chosen = [row for row in rows if row.needs_profile]
    left_s = {False: _AUTO_TOTAL_S, True: _AUTO_COMPILED_TOTAL_S}
    for row in rows:
        device, time_s = row.case.device, measuring_time_s(row)
        small = row.cost.footprint_bytes <= _AUTO_MEMORY_SHARE * device.memory_bytes
        last = device.is_gpu and row.experiment.variant(row.variant).compiles
        limit_s = _AUTO_FOCUS_S if last or row.case.params == focus else _AUTO_ROW_S
        if row.needs_timing and row.prediction and small and time_s <= min(limit_s, left_s[last]):
            chosen.append(row)
            left_s[last] -= time_s
    return chosen


class Jobs:
    """`points` are the page's own, the selected one first. Cheap ones may start `by_itself`."""

    def __init__(
        self, source: LiveSource, points: Sequence[Point], *, by_itself: bool = True
    ) -> None:
        self._by_itself, self.has_just_started = by_itself, False
        self._source, self._points = source, points
        self._viewer: str = st.session_state.setdefault("viewer", uuid.uuid4().hex)

    @property
    def job(self) -> Job | None:
        return st.session_state.get("job")

    @property
    def running(self) -> bool:
        return self.job is not None and self.job.running

    def _own(self, job: Job) -> Job:
        """Make `job` this viewer's. It stops once their tab is closed or loses its connection."""
        job.is_watched = connection_check()
        st.session_state["job"] = job
        return job

    def _start(self, rows: Sequence[Row], *, again: bool = False) -> Job:
        return self._own(self._source.measure(self._viewer, rows, again=again))

    def measure_now(self, rows: Sequence[Row], *, keep: bool = True) -> None:
        """Results that are not to `keep` stay out of the store, which all viewers share."""
        if keep:
            self._start(rows, again=True)
        else:
            self._own(self._source.probe(self._viewer, rows))

    def profile_now(self, rows: Sequence[Row]) -> None:
        self._own(self._source.profile(self._viewer, rows))

    def count_now(self, rows: Sequence[Row]) -> None:
        self._own(self._source.count(self._viewer, rows))

    def start_what_is_cheap(self, revision: str = "") -> None:
        """Once per change of settings or code, so that a cancelled or failed job stays stopped."""
        source = self._source
        source.queue.warm_up()
        # Ceilings come first: they tell what is cheap.
        points = self._points if source.has_ceilings else [source.ceilings_point()]
        request = (source.device, list(points), revision)
        previous = st.session_state.get("request")
        if request == previous:
            return
        new_device = previous is None or previous[0] != source.device
        if previous and new_device:
            st.session_state["queue"].cancel(self._viewer)
        st.session_state.update(request=request, queue=source.queue)
        # A probe that failed or was contended gets one more try for each new viewer.
        rows = source.lacking_ceilings() if new_device or not source.has_ceilings else []
        if source.has_ceilings and self._by_itself:
            shown = source.rows(points)
            rows += _cheap(shown, points[0].params)
            rows += [row for row in shown if row.time_s and unprobed(row.priced)]  # for its probes
        job = self._start(rows)
        self.has_just_started = job.running and source.has_ceilings

    def wait_for_first_result(self) -> bool:
        """Whether it came at once. Using the session's state lets a new request end the wait."""
        until_s = time.monotonic() + _FIRST_RESULT_S
        while (job := self.job) and job.running and not job.done:
            if job.ahead or time.monotonic() > until_s:
                return False
            time.sleep(_GLANCE_S)
        return True

    def _on_measure(self, again: bool, selected_only: bool = False) -> None:
        points = self._points[:1] if selected_only else self._points
        if not self._source.has_ceilings:
            points = [self._source.ceilings_point()]
        self._start(self._source.rows(points), again=again)

    def progress(self, count: str) -> None:
        """How far the job is, or its place in the queue, beside Cancel."""
        if job := self.job:
            st.progress(job.done / max(job.total, 1), f"{count}: {job.stage}")
            st.button("Cancel", on_click=self._source.queue.cancel, args=(self._viewer,))

    def troubles(self) -> None:
        """Why the job stopped early, and what disturbed it."""
        job = self.job
        if job and job.error and not job.counts:  # the counters' section has its own
            st.error(f"Measuring stopped: {literal(job.error)}")
        if job and job.viewer_left:
            st.info("Measuring stopped when this page lost its connection. Its results are kept.")
        if job and job.notices:
            st.warning(f"The measuring was disturbed: {literal(job.notices[-1])}")

    def bar(self, rows: Sequence[Row], where: DeltaGenerator) -> None:
        """Progress and Cancel while a job runs; otherwise the buttons that start one."""
        job = self.job
        with where.container(
            horizontal=True, horizontal_alignment="right", vertical_alignment="center"
        ):
            if job and job.running:
                done = f"{job.done} of {job.total} done"
                if job.compiled_points and job.only_compiled_left:
                    done += ". Compiled variants arrive last"
                self.progress(done if self._source.has_ceilings else "Ceilings first")
            else:
                self._buttons(rows)
        self.troubles()
        if job and (lost := self._failed_repeats(job, rows)):
            st.warning(f"A repeat failed, so the earlier result is shown: {literal(lost[0])}")

    def _buttons(self, rows: Sequence[Row]) -> None:
        if missing := [row for row in rows if row.needs_timing or row.needs_profile]:
            estimate = units.duration(max(1, round(sum(map(measuring_time_s, missing)))))
            label = f"Measure {len(missing)} more (about {estimate})"
            st.button(
                label, type="primary", key="measure", on_click=self._on_measure, args=(False,)
            )
        if not any(row.measurable for row in rows):
            return
        if len(self._points) == 1 or not self._by_itself:
            st.button("Measure again", on_click=self._on_measure, args=(True,))
            return
        with st.popover("Measure again"):
            st.button(
                "The selected point", on_click=self._on_measure, args=(True, True), width="stretch"
            )
            st.button("The whole sweep", on_click=self._on_measure, args=(True,), width="stretch")

    @staticmethod
    def _failed_repeats(job: Job, rows: Sequence[Row]) -> list[str]:
        failed = {r.key: r for r in list(job.results) if isinstance(r, Measurement) and not r.ok}
        shown = (row.measurement.key for row in rows if row.measurement and row.measurement.ok)
        return [failed[key].reason or failed[key].status for key in shown if key in failed]
