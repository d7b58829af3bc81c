"""A page that shows one of its experiments at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import streamlit as st

from perfcore.errors import quoted
from perfcore.experiments import registry
from perfcore.experiments.spec import Experiment
from perfcore.ui.frame import address, experiment_view
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.experiment_view import Picture
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.shell import literal
from perfcore.ui.topics import ring, scaling, speed_and_error, warp, watts

_SETTING = "experiment"
_PICTURES = {
    "precision": Picture(speed_and_error.show, first=True),
    "power": Picture(watts.show, first=True),
    "coalescing": Picture(warp.show),
    "overhead": Picture(scaling.show),
    "collectives": Picture(ring.show),
}


@dataclass(frozen=True)
class Tabs:
    title: str
    labels: Mapping[str, str]
    chosen: str

    def _pick(self) -> None:
        st.session_state[f"{self.title}.picked"] = st.session_state[f"{self.title}.tabs"]
        address.discard()

    def draw(self, controls: Controls) -> None:
        """Call it just after the heading."""
        controls.keep_in_link(_SETTING, self.chosen, next(iter(self.labels)))
        if len(self.labels) > 1:
            st.session_state[key := f"{self.title}.tabs"] = self.chosen
            st.segmented_control(
                "Experiment",
                list(self.labels),
                format_func=self.labels.__getitem__,
                required=True,
                label_visibility="collapsed",
                key=key,
                on_change=self._pick,
            )


def _chosen(title: str, names: list[str]) -> str:
    """By a click, else by the link, else as the viewer left it."""
    key, arrived = f"{title}.shown", all(map(address.is_new_page, names))
    if picked := st.session_state.pop(f"{title}.picked", None):
        st.session_state[key] = picked
    elif st.query_params.keys() - {"source"} if arrived else address.was_navigated():
        linked = st.query_params.get(_SETTING, names[0]).strip().lower()
        if linked not in names:
            complaint = f"this page has no experiment {quoted(linked)}"
            st.warning(f"{literal(complaint)}. Showing the first instead.")
        st.session_state[key] = linked if linked in names else names[0]
    return str(st.session_state.get(key, names[0]))


def _show_topic(topic: Experiment, tabs: Tabs) -> None:
    page = Page(topic, tabs.title, topic.question, needs_gpu=topic.needs_gpu)
    tabs.draw(page.controls)
    experiment_view.show(page, _PICTURES.get(topic.name))


Own = Mapping[str, tuple[str, Callable[[Tabs], None]]]


def show(title: str, before: Own | None = None, after: Own | None = None) -> None:
    """The page's topics, between views that draw themselves, each with its label."""
    topics: Own = {
        topic.name: (topic.label, partial(_show_topic, topic))
        for topic in registry.pages()[title]
        if topic.name not in (before or {})
    }
    views = {**(before or {}), **topics, **(after or {})}
    chosen = _chosen(title, list(views))
    views[chosen][1](Tabs(title, {name: label for name, (label, _) in views.items()}, chosen))
