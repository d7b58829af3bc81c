"""The viewer's choice of source, which holds for every page."""

import streamlit as st

from perfcore import sources, units
from perfcore.errors import quoted
from perfcore.hardware import catalogue, local
from perfcore.results.recorded import recorded_gpus
from perfcore.ui import streamlit_compat
from perfcore.ui.frame import address, widgets
from perfcore.ui.frame.messages import literal

_KEY = "source"
_HELP = (
    "Live numbers are measured here. Recorded ones were measured on another machine. "
    "Predicted ones were never measured."
)


def _labels() -> dict[str, str]:
    labels = {gpu.address: f"Live: {gpu.name} ({gpu.address})" for gpu in local.gpus()}
    labels["cpu"] = "Live: this machine's CPU"
    labels |= {f"recorded-{k}": f"Recorded: {catalogue.by_key(k).label}" for k in recorded_gpus()}
    sheets = catalogue.catalogue().values()
    return labels | {f"predicted-{sheet.key}": f"Predicted: {sheet.label}" for sheet in sheets}


def choose(name: str) -> None:
    st.session_state[_KEY] = name


def source_setting() -> dict[str, str]:
    """What a link must hold to open on this viewer's source."""
    name = st.session_state[_KEY]
    return {} if name == local.find().address else {_KEY: name}


def _follow_link() -> None:
    default = local.find().address
    st.session_state.setdefault(_KEY, default)
    if streamlit_compat.is_history_navigation():
        wanted = st.query_params.get(_KEY, default)
    elif address.has_just_arrived() or address.link() is not None:
        wanted = st.query_params.get(_KEY, st.session_state[_KEY])
    else:
        return
    if wanted not in _labels():
        complaint = f"the link's source {quoted(wanted)} is not available here"
        st.warning(f"{literal(complaint)}. Showing the default instead.")
        wanted = default
    choose(wanted)


def chosen(*, draw: bool = True) -> sources.Source:
    """A page that has no use for the source does not `draw` the choice, but hands it on."""
    _follow_link()
    name = st.session_state[_KEY]
    if draw:
        widgets.choice(
            st.sidebar, "Source", _labels(), "source.box", name, choose, menu=True, help=_HELP
        )
    kind, _, gpu = name.partition("-")
    if kind == "recorded":
        return sources.RecordedSource(gpu)
    return sources.predicted(gpu) if kind == "predicted" else sources.live(local.find(kind))


def show_store_faults(met: str | None = None) -> None:
    """Every page still works without the store, so these are warnings. The page `met` one."""
    store = sources.results()
    problem = store.problem() or met
    if problem and store.unsaved:
        waiting = units.count(store.unsaved, "result")
        st.warning(f"{literal(str(problem))}. Held in memory until then: {waiting}.")
    elif problem:
        st.warning(f"{literal(str(problem))}. Recordings and predictions still work.")
    if store.notice:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.warning(literal(store.notice))
            st.button("Dismiss", on_click=setattr, args=(store, "notice", None))
