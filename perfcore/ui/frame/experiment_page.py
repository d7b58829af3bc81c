"""The frame around an experiment: its controls, its jobs, and a view that redraws as they end."""

from collections.abc import Callable, Sequence

import streamlit as st

from perfcore.experiments import registry
from perfcore.experiments.spec import Experiment, Param
from perfcore.experiments.sweeps import Sweep
from perfcore.findings import listed
from perfcore.hardware import catalogue, local
from perfcore.results import recorded
from perfcore.results.calibrations import Calibration
from perfcore.results.types import LOADS, Params, Point, result_key
from perfcore.sources import LiveSource, RecordedSource, Source, predicted
from perfcore.ui.frame import code_view
from perfcore.ui.frame.experiment_controls import ExperimentControls
from perfcore.ui.frame.jobs import Jobs
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.messages import literal, one_line_errors
from perfcore.ui.frame.progress import redraw_while
from perfcore.ui.frame.tabs import Tabs
from perfcore.ui.frame.view import View

POLL_S = 0.25
_CPU_POLL_S = 0.75  # each redraw competes with what is being timed
_LOAD = Param(
    "load",
    "Load",
    "burst",
    "Bursts have rests between them. Sustained load reaches the power cap and is slower.",
    choices=LOADS,
)


def source_for(experiment: Experiment, chosen: Source, *, needs_gpu: bool) -> tuple[Source, str]:
    """The viewer's source, or another one and why."""
    holders = recorded.holders(experiment.name)
    if chosen.kind == "recorded" and chosen.gpu not in holders:
        hint = "".join(f" The {catalogue.by_key(gpu).label}'s does." for gpu in holders[:1])
        return predicted(chosen.gpu), f"This card's recording does not hold this experiment.{hint}"
    if needs_gpu and not chosen.device.is_gpu:
        other = RecordedSource(holders[0]) if holders else predicted(catalogue.DEFAULT_GPU)
        return other, "This needs a GPU, so another card stands in for the CPU."
    return chosen, ""


def _recorded_elsewhere(experiment: Experiment, source: RecordedSource) -> str:
    """A sentence about the usual variants that only another card's recording holds."""
    held = recorded.variants(source.gpu, experiment.name)
    lacking = [name for name in experiment.opening_variants(source.device) if name not in held]
    for gpu in recorded.holders(experiment.name) if lacking else ():
        if names := [f"`{n}`" for n in lacking if n in recorded.variants(gpu, experiment.name)]:
            other = catalogue.by_key(gpu).label
            return f" That recording lacks {listed(names)}, which the {other}'s has."
    return ""


class ExperimentPage(Page):
    controls: ExperimentControls

    @one_line_errors()
    def __init__(
        self,
        experiment: Experiment,
        title: str,
        question: str,
        *,
        tabs: Tabs | None = None,
        needs_gpu: bool = False,
    ) -> None:
        self.experiment = experiment
        super().__init__(experiment.name, title, question, tabs=tabs)
        self._variants, self._load = experiment.choose_variants(), "burst"
        self._is_recorded = bool(recorded.holders(experiment.name))
        source, why = source_for(experiment, self.source, needs_gpu=needs_gpu)
        if why:
            self.use(source)
        self.on_gpu = self.source.device.is_gpu
        self._describe_source(why)

    def _make_controls(self) -> ExperimentControls:
        return ExperimentControls(self.experiment, self.source.device)

    def _describe_source(self, why: str = "") -> None:
        """`why` it is not the one that the viewer chose."""
        source, card, where = self.source, self.source.card(), ""
        if isinstance(source, RecordedSource):
            date, torch = source.date_of(self.name), source.versions["torch"]
            where = f"Measured on another machine on {date}, torch {torch}."
            where += _recorded_elsewhere(self.experiment, source)
        elif not isinstance(source, LiveSource):
            where = "Nothing here was measured."
        elif not local.gpus():
            kind = "recorded" if self._is_recorded else "predicted"
            where = f"No GPU ({local.why_no_gpu()}): pick a {kind} one under Source."
        using = f"Predictions use {card.label}." if self.on_gpu else ""
        self.note(why, where, using, *map(literal, card.notes))

    def predict_from(self, calibration: Calibration) -> None:
        self.use(self.source.using(calibration))
        self._describe_source()

    def predict_instead(self, reason: str) -> None:
        """Where a catalogued card cannot measure these settings here, show its prediction."""
        if self.source.kind == "live" and self.source.sheet:
            self.use(predicted(self.source.sheet.key))
            self._describe_source(f"{reason[0].upper()}{reason[1:]}.")

    def timing_controls(self) -> None:
        """Which variants to compare, and under what load."""
        usual = self.experiment.opening_variants(self.source.device)
        if isinstance(self.source, RecordedSource):
            held = recorded.variants(self.source.gpu, self.name)
            usual = tuple(name for name in usual if name in {*held, *self._variants})
        self._variants = self.controls.variants(usual)
        if self.on_gpu and self.source.kind != "predicted":
            self._load = self.controls.choice(_LOAD)

    def swap_variant(self, usual: str, other: str) -> None:
        """Where `usual` is chosen, run `other` in its place."""
        swapped = (other if name == usual else name for name in self._variants)
        self._variants = tuple(dict.fromkeys(swapped))

    def point(self, params: Params, variants: Sequence[str] | None = None) -> Point:
        return Point(self.experiment.name, params, tuple(variants or self._variants), self._load)

    def _cite_prediction_unless_recorded(self, point: Point) -> None:
        known = self.source.measurements(point.experiment)
        keys = (result_key(variant, point.params, point.load) for variant in point.variants)
        if not any(key in known for key in keys):
            self.cite(self.source_origin("predicted"))
            self.note(
                "The recording does not hold these settings, so they are only predicted,",
                f"from {self.source.card().label}.",
            )

    def show(
        self, focus: Sweep | Params, draw: Callable[[View], None], also: Sequence[Point] = ()
    ) -> None:
        """Measure the selected point, `also` and the sweep, and redraw as the results land."""
        sweep = focus if isinstance(focus, Sweep) else None
        selected = self.point(focus.focus if isinstance(focus, Sweep) else focus)
        swept = [self.point(sweep.at(value)) for value in sweep.positions()] if sweep else []
        points = [selected, *also, *(point for point in swept if point != selected)]

        def with_code(view: View) -> None:
            draw(view)
            view.section("Code", code_view.show, self, view.focus, view.jobs)

        self.show_points(points, with_code, sweep)

    @one_line_errors()
    def show_points(
        self,
        points: Sequence[Point],
        draw: Callable[[View], None],
        sweep: Sweep | None = None,
        *,
        by_itself: bool = True,
    ) -> None:
        jobs = None
        if isinstance(self.source, LiveSource):
            jobs = Jobs(self.source, points, by_itself=by_itself)
            # The same points of an edited plugin are a new request.
            is_plugin = isinstance(self.name, registry.PluginName)
            jobs.start_what_is_cheap(registry.revision(self.name) if is_plugin else "")

        def results() -> None:
            view = View(self, points, sweep, jobs)
            if jobs:
                jobs.bar(view.requested, self.actions)
            if view.rows and all(row.status == "unsupported" for row in view.rows):
                view.refusal()
            else:
                draw(view)

        if self.source.kind == "recorded":
            self._cite_prediction_unless_recorded(points[0])
        poll_s = POLL_S if self.on_gpu else _CPU_POLL_S
        redraw_while(lambda: jobs is not None and jobs.running, results, poll_s)
        if jobs and jobs.has_just_started and jobs.wait_for_first_result():
            st.rerun()  # sooner than the next poll
