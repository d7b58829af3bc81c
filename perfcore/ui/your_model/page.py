"""The frame around a model: its source, its settings, and the step that they select."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import streamlit as st

from perfcore import model_runs
from perfcore.errors import PerfcoreError
from perfcore.experiments.spec import Param
from perfcore.modules.advice import predict_step
from perfcore.modules.results import ModelRow
from perfcore.plugins.model_file import ModelFile
from perfcore.plugins.offered_models import Offered
from perfcore.sources import LiveSource
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import as_text, literal, one_line_errors
from perfcore.ui.frame.tabs import Tabs
from perfcore.ui.model_plan import parameter_count
from perfcore.ui.your_model.controls import ModelControls

TITLE = "Your model"

_QUESTION = "Where do its time and memory go, and what would make it faster?"
_ON_CPU = Param(
    "on_cpu",
    "Run it small on this CPU",
    False,
    "Predict and measure for this machine's CPU, at the sizes that the function gives for one.",
)


def show_faults(tabs: Tabs, faults: Sequence[PerfcoreError]) -> NoReturn:
    """The whole page, where the chosen function did not load."""
    page = Page("your_model", TITLE, _QUESTION, tabs=tabs, has_source=False)
    page.cite(Origin("failed", "The file did not load"))
    for fault in faults:
        st.error(literal(str(fault)))
    st.button("Try again", help="An edited file is loaded again")
    page.controls.stop()


class ModelPage(Page):
    controls: ModelControls

    def __init__(
        self, model: ModelFile, offered: Offered, tabs: Tabs, faults: Sequence[PerfcoreError]
    ) -> None:
        self.model, self.offered = model, offered
        super().__init__("your_model", TITLE, _QUESTION, tabs=tabs)
        on_cpu = not self.source.device.is_gpu and self.controls.flag(self.controls.own(_ON_CPU))
        if on_cpu:
            self.cite(self.source_origin("predicted"))
            self.note("Numbers are predicted unless marked. A CPU's say little about a GPU's.")
        else:
            self.predict_for_a_gpu()
        for fault in faults:
            st.error(literal(str(fault)))

    def _make_controls(self) -> ModelControls:
        return ModelControls(self.model.experiment, self.source.device)

    @property
    def live(self) -> LiveSource | None:
        return self.source if isinstance(self.source, LiveSource) else None

    def step(self) -> ModelRow:
        """Draws the controls, and predicts what they select. A fault ends the page."""
        try:
            setup = self.controls.setup()
            params = self.controls.params()
            with st.spinner("Following the step"):
                row = predict_step(self.model.follow, params, setup, self.source.card())
        except PerfcoreError as error:
            st.error(literal(str(error)))
            self.controls.stop()
        self.attach([row])
        return row

    @one_line_errors()
    def attach(self, rows: Sequence[ModelRow]) -> None:
        """Whatever has been measured of these steps, on this version of the file."""
        if self.live:
            model_runs.attach(self.live, self.model, [r for r in rows if not model_runs.refusal(r)])

    def introduce(self, row: ModelRow) -> None:
        """The badge, and the model's line."""
        origin = self.source_origin("live" if row.time_s else "predicted")
        about = {"file": self.offered.path.name, "function": self.offered.function}
        self.cite(replace(origin, record=lambda: {**origin.record(), "model": about}))
        summary = as_text(self.model.experiment.summary.removesuffix("."))
        where = literal(f"{self.offered.path.name}:{self.offered.function}")
        facts = [f"{where}, {parameter_count(row.parameters)} parameters", summary]
        st.markdown(f"{'. '.join(filter(None, facts))}.")
        if self.offered.is_example:
            st.sidebar.caption("For your own, start with  \n`perfcore --model FILE.py`")
