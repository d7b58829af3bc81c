"""What surrounds every page: the choice of source, and errors as one line."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from perfcore import sources, units
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.hardware import catalogue, local
from perfcore.results.recorded import recorded_gpus

BADGES = {"live": "green", "recorded": "orange", "predicted": "gray"}

_STYLE = """<style>
.stMainBlockContainer { padding: 4rem 2.5rem 3rem; }
[data-testid=stSidebarHeader] { height: 2rem; margin-bottom: 0; }
.st-key-heading { margin-bottom: -0.9rem; }
[class*=st-key-chart-]:not([class*=st-key-chart-export]) { position: relative; }
[class*=st-key-chart-export] { position: absolute; top: -0.6rem; right: 0; z-index: 1; }
[data-testid=stCaptionContainer] { opacity: 0.8; }
/* Figures and formulas use st.text: st.code loads a highlighter, which takes half a second. */
[data-testid=stText] * { font: 0.85rem/1.6 "Source Code Pro", monospace; white-space: pre-wrap; }
[class*=st-key-notices] { background: #e8a00a22; border-radius: 0.5rem; padding: 0.6rem 1rem; }
[class*=st-key-notices] [data-testid=stText] *, [class*=st-key-prose] [data-testid=stText] * {
  font: inherit;
}
.st-key-prose-small { font-size: 0.85rem; opacity: 0.8; }
[data-testid=stAlert] code { white-space: pre-wrap; }
</style>"""


def preload() -> None:
    """Do the first page's slow imports and driver queries before a browser asks for it."""
    local.versions(local.find())
    importlib.import_module("perfcore.ui.frame.page")


def literal(text: str) -> str:
    """Text from a user or a library, as a code span that Markdown leaves alone."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _source_labels() -> dict[str, str]:
    labels = {gpu.address: f"Live: {gpu.name} ({gpu.address})" for gpu in local.gpus()}
    labels["cpu"] = "Live: this machine's CPU"
    labels |= {f"recorded-{k}": f"Recorded: {catalogue.by_key(k).label}" for k in recorded_gpus()}
    sheets = catalogue.catalogue().values()
    return labels | {f"predicted-{sheet.key}": f"Predicted: {sheet.label}" for sheet in sheets}


def remember_source() -> None:
    """Take it from the link on a viewer's first page, even one that has no use for it."""
    if "source" not in st.session_state:
        labels = _source_labels()
        wanted = st.query_params.get("source", default_source())
        if wanted not in labels:
            complaint = f"the link's source {quoted(wanted)} is not available here"
            st.warning(f"{literal(complaint)}. Showing the default instead.")
        st.session_state["source"] = wanted if wanted in labels else default_source()


def _choose_source() -> None:
    remember_source()
    labels = _source_labels()
    # A widget's own state ends with its page, so the choice is kept beside it.
    st.session_state["source.box"] = st.session_state["source"]
    st.sidebar.selectbox(
        "Source",
        list(labels),
        format_func=labels.__getitem__,
        key="source.box",
        on_change=lambda: st.session_state.update(source=st.session_state["source.box"]),
        help="Live numbers are measured here. Recorded ones were measured on another machine. "
        "Predicted ones were never measured.",
    )


def default_source() -> str:
    return local.find().address


def source_setting() -> dict[str, str]:
    """What a link must hold to open on this viewer's source."""
    source = st.session_state["source"]
    return {} if source == default_source() else {"source": source}


def set_up_page() -> None:
    # The browser would fetch a Material icon from Google, here or on an `st.Page`.
    st.set_page_config(page_icon="📈", layout="wide", initial_sidebar_state=320)
    st.html(_STYLE)


def show_heading(where: DeltaGenerator, title: str, badge: str, colour: str) -> None:
    st.set_page_config(page_title=f"{title} · GPU Performance Explorer")
    with where.container(horizontal=True, vertical_alignment="center"):
        st.title(title, anchor=False, width="content")
        st.markdown(f":{colour}-badge[{badge}]")


def show_store_faults(met: str | None = None) -> None:
    """Every page still works without the store, so these are warnings. The page `met` one."""
    store = sources.results()
    problem = store.problem() or met
    if problem is None and store.notice is None:
        return
    with st.container():
        if problem and store.unsaved:
            waiting = units.count(store.unsaved, "result")
            st.warning(f"{literal(str(problem))}. Held in memory until then: {waiting}.")
        elif problem:
            st.warning(f"{literal(str(problem))}. Recordings and predictions still work.")
        if store.notice:
            with st.container(horizontal=True, vertical_alignment="center", wrap=False):
                st.warning(literal(store.notice))
                st.button("Dismiss", on_click=setattr, args=(store, "notice", None))


def open_page() -> sources.Source:
    """Set the page up and return the source that the viewer has chosen."""
    set_up_page()
    _choose_source()
    kind, _, gpu = st.session_state["source"].partition("-")
    if kind == "recorded":
        return sources.RecordedSource(gpu)
    if kind == "predicted":
        return sources.predicted(gpu)
    show_store_faults()
    return sources.live(local.find(kind))


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the page with the message of an error that is meant for the user."""
    try:
        yield
    except PerfcoreError as error:
        hint = " Change it in the sidebar." if isinstance(error, InputError) else ""
        st.error(literal(str(error)) + hint)
        st.stop()
