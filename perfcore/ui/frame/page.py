"""The frame that every page fills: heading, controls, measuring, and a view to draw."""

from collections.abc import Callable, Sequence

import streamlit as st

from perfcore.experiments import registry
from perfcore.experiments.spec import Experiment, Param
from perfcore.experiments.sweeps import Sweep
from perfcore.hardware import catalogue, local
from perfcore.results import recorded
from perfcore.results.calibrations import Calibration
from perfcore.results.types import LOADS, Params, Point
from perfcore.sources import LiveSource, RecordedSource, Source, predicted
from perfcore.ui import model_picker
from perfcore.ui.frame.controls import OWN_CHOICE
from perfcore.ui.frame.experiment_controls import ExperimentControls
from perfcore.ui.frame.measuring import Measuring
from perfcore.ui.frame.planning import Plan
from perfcore.ui.frame.shell import BADGES, literal, one_line_errors, open_page, show_heading
from perfcore.ui.frame.view import View, source_label

POLL_S = 0.25
_CPU_POLL_S = 0.75  # each redraw competes with what is being timed
_LOAD = Param(
    "load",
    "Load",
    "burst",
    "Bursts have rests between them. Sustained load reaches the power cap and is slower.",
    choices=LOADS,
)


def _source_note(source: Source, experiment: str, is_recorded: bool) -> str:
    if isinstance(source, RecordedSource):
        date = source.date_of(experiment)
        return f"Measured on another machine on {date}, torch {source.versions['torch']}."
    if not isinstance(source, LiveSource):
        return "Nothing here was measured."
    if not local.gpus():
        kind = "recorded" if is_recorded else "predicted"
        return f"No GPU ({local.why_no_gpu()}): pick a {kind} one under Source."
    return ""


class Page:
    @one_line_errors()
    def __init__(
        self, experiment: Experiment, title: str, question: str, *, needs_gpu: bool = False
    ) -> None:
        self.experiment, self.source = experiment, open_page()
        self._is_recorded = recorded.has(catalogue.DEFAULT_GPU, experiment.name)
        self._why_not_chosen = ""
        if self.source.kind == "recorded" and not recorded.has(self.source.gpu, experiment.name):
            self.source = predicted(self.source.gpu)
            self._why_not_chosen = "This card's recording does not hold this experiment."
        elif needs_gpu and not self.source.device.is_gpu:
            has_one = recorded.has(gpu := catalogue.DEFAULT_GPU, experiment.name)
            self.source = RecordedSource(gpu) if has_one else predicted(gpu)
            self._why_not_chosen = "This needs a GPU, so another card stands in for the CPU."
        self.on_gpu = self.source.device.is_gpu
        heading, self._actions = st.container(key="heading").columns(
            [6, 5], vertical_alignment="center"
        )
        self._actions.empty()  # a fragment may write only to a container that is already in use
        self._title, self._heading, self._caption = title, heading.empty(), st.empty()
        show_heading(self._heading, title, source_label(self.source), BADGES[self.source.kind])
        self._question = question
        self._show_caption()
        self.controls = ExperimentControls(experiment, self.source.device)
        self._variants, self._load = experiment.choose_variants(), "burst"

    def _show_caption(self) -> None:
        basis = self.source.basis()
        using = f"Predictions use {basis.label}." if self.on_gpu else ""
        notes = " ".join(map(literal, basis.notes))
        note = _source_note(self.source, self.experiment.name, self._is_recorded)
        self._caption.caption(f"{self._question} {self._why_not_chosen} {note} {using} {notes}")

    def predict_from(self, calibration: Calibration) -> None:
        self.source = self.source.using(calibration)
        self._show_caption()

    def predict_instead(self, reason: str) -> None:
        """Where a catalogued card cannot measure these settings here, show its prediction."""
        if self.source.kind == "live" and self.source.sheet:
            self.source = predicted(self.source.sheet.key)
            self._why_not_chosen = f"{reason[0].upper()}{reason[1:]}."
            show_heading(self._heading, self._title, source_label(self.source), BADGES["predicted"])
            self._show_caption()

    def pick_model(self, own_label: str, question: str) -> Plan | None:
        """Offer models beside the experiment. Choosing one makes this a page of predictions."""
        loaded = model_picker.pick_model(self.controls, OWN_CHOICE, own_label)
        if loaded is None:
            return None
        plan = Plan(self.experiment.name, self.source, self.controls)
        plan.loaded = loaded
        show_heading(self._heading, self._title, plan.label, BADGES["predicted"])
        self._caption.caption(f"{question} {plan.note}")
        return plan

    def timing_controls(self) -> None:
        """Which variants to compare, and under what load."""
        self._variants = self.controls.variants()
        if self.on_gpu and self.source.kind != "predicted":
            self._load = self.controls.choice(_LOAD)

    def swap_variant(self, usual: str, other: str) -> None:
        """Where `usual` is chosen, run `other` in its place."""
        self._variants = tuple(other if name == usual else name for name in self._variants)

    def point(self, params: Params, variants: Sequence[str] | None = None) -> Point:
        return Point(self.experiment.name, params, tuple(variants or self._variants), self._load)

    def _notice_edits(self) -> None:
        """The same points of an edited plugin are a new request."""
        if not isinstance(name := self.experiment.name, registry.PluginName):
            return
        key, revision = f"revision of {name}", registry.revision(name)
        if st.session_state.get(key, revision) != revision and "request" in st.session_state:
            st.session_state["request"] = (st.session_state["request"][0], [])
        st.session_state[key] = revision

    @one_line_errors()
    def show(
        self, focus: Sweep | Params, draw: Callable[[View], None], also: Sequence[Point] = ()
    ) -> None:
        """Measure the selected point, `also` and the sweep, and redraw as the results land."""
        sweep = focus if isinstance(focus, Sweep) else None
        selected = self.point(focus.focus if isinstance(focus, Sweep) else focus)
        swept = [self.point(sweep.at(value)) for value in sweep.positions()] if sweep else []
        points = [selected, *also, *(point for point in swept if point != selected)]
        self.show_points(points, draw, sweep)

    @one_line_errors()
    def show_points(
        self,
        points: Sequence[Point],
        draw: Callable[[View], None],
        sweep: Sweep | None = None,
        *,
        by_itself: bool = True,
    ) -> None:
        measuring = None
        if isinstance(self.source, LiveSource):
            measuring = Measuring(self.source, points, by_itself=by_itself)
        if measuring:
            self._notice_edits()
            measuring.start_what_is_cheap()
        polling = measuring is not None and measuring.running

        @st.fragment(run_every=(POLL_S if self.on_gpu else _CPU_POLL_S) if polling else None)
        @one_line_errors()
        def results() -> None:
            if measuring and measuring.running != polling:
                st.rerun()  # only a full run starts or stops the polling
            view = View(self.source, points, sweep, dict(self.controls.values), measuring)
            if measuring:
                measuring.bar(view.requested, self._actions)
            elif self.source.kind == "recorded" and not any(row.measurement for row in view.focus):
                self._actions.caption(
                    "Not in the recording, so only predicted.", text_alignment="right"
                )
            draw(view)

        results()
