"""Measuring a step on the page's device, with or without a change."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

from perfcore import model_runs
from perfcore.hardware import local
from perfcore.modules.results import Advice, ModelRow
from perfcore.ui.frame.jobs import Jobs
from perfcore.ui.frame.progress import redraw_while
from perfcore.ui.model_check import why_no_card
from perfcore.ui.your_model.page import ModelPage


class ModelJobs(Jobs):
    """Nothing starts without a click, but for the ceilings of a device that has none."""

    def __init__(self, page: ModelPage) -> None:
        assert page.live, "only a live source measures"
        super().__init__(page.live, (), by_itself=False)
        self._page = page

    def measure(self, rows: Sequence[ModelRow], *, profile: bool) -> None:
        source, viewer, model = self._source, self._viewer, self._page.model
        self._own(model_runs.measure(source, viewer, model, rows, again=True, profile=profile))

    def try_it(self, advice: Advice) -> None:
        """Both steps are timed now, so that the gain is not that of a cooler or a quieter card."""
        self.measure([advice.before, advice.after], profile=False)
        st.session_state["trying"] = self.job, advice.change

    def is_trying(self, advice: Advice) -> bool:
        job, change = st.session_state.get("trying", (None, ""))
        return self.running and job is self.job and change == advice.change

    def follow(self) -> None:
        """Progress beside the title. The page is drawn again when the job has ended."""

        def bar() -> None:
            if self.running:
                with self._page.actions.container(horizontal=True, vertical_alignment="center"):
                    self.progress("Measuring" if self._source.has_ceilings else "Ceilings first")

        redraw_while(lambda: self.running, bar)
        self.troubles()


def await_ceilings(page: ModelPage) -> None:
    """A CPU has no datasheet, so the page ends here until its ceilings have been measured."""
    if page.live and page.source.card().ceilings is None:
        jobs = ModelJobs(page)
        jobs.start_what_is_cheap()
        jobs.follow()
        st.info("Predictions for this device need its ceilings, which are measured once.")
        page.controls.stop()


def why_not_measured(page: ModelPage, row: ModelRow) -> str:
    """As Markdown. It is empty for a step that can be measured."""
    if page.live:
        refusal = model_runs.refusal(row)
        return f"The step cannot be measured: {refusal[1]}." if refusal else ""
    return why_no_card() + " The CPU source can run it small." * (not local.gpus())


def measure_button(page: ModelPage, row: ModelRow, jobs: ModelJobs | None) -> None:
    if jobs:
        jobs.follow()
    if jobs and jobs.running:
        return
    why_not = why_not_measured(page, row)
    with page.actions.container(horizontal=True, horizontal_alignment="right"):
        st.button(
            "Measure again" if row.measurement else "Measure",
            "measure",
            why_not or "Time the real step, and profile it layer by layer",
            partial(jobs.measure, [row], profile=True) if jobs else None,
            type="secondary" if row.time_s else "primary",
            disabled=bool(why_not),
        )
    if jobs and why_not:
        st.warning(why_not)
