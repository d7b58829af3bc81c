"""The parts of the Your code page: the choice of a plugin's experiment, and how to add one."""

from collections.abc import Sequence
from pathlib import Path

import streamlit as st

from perfcore.errors import PerfcoreError, quoted
from perfcore.experiments import registry
from perfcore.experiments.spec import Experiment
from perfcore.plugins import files
from perfcore.plugins.plugin import Plugin
from perfcore.ui.frame import address
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.shell import literal, set_up_page, show_heading

_CHOSEN = "your_code.experiment"
_PACKAGE = Path(__file__).parents[1]
_EXAMPLES = (
    _PACKAGE.parent if (_PACKAGE / "kernels").is_symlink() else _PACKAGE / "_app"
) / "examples"


def chosen(plugins: Sequence[Plugin], faults: Sequence[PerfcoreError]) -> Experiment | None:
    """By the link, or else as the viewer left it. None while an edit may have broken it."""
    experiments = {name: each for plugin in plugins for name, each in plugin.experiments.items()}
    linked = st.query_params.get("experiment")
    if st.query_params.keys() - {"source"} and address.was_navigated():
        st.session_state[_CHOSEN] = linked
        if linked is not None and linked not in experiments and plugins and not faults:
            complaint = f"no loaded plugin has the link's experiment {quoted(linked)}"
            st.warning(f"{literal(complaint)}. Showing the first instead.")
    if (name := st.session_state.get(_CHOSEN)) not in experiments:
        if not plugins or (name and faults):
            return None
        name = st.session_state[_CHOSEN] = next(iter(experiments))
    return experiments[name]


def _pick(name: str | None = None) -> None:
    st.session_state[_CHOSEN] = name or st.session_state[f"{_CHOSEN}.box"]
    address.discard()


def show_picker(page: Page, plugins: Sequence[Plugin]) -> None:
    names, name = [n for plugin in plugins for n in plugin.experiments], str(page.experiment.name)
    page.controls.keep_in_link("experiment", name, names[0] if len(names) == 1 else "")
    if len(names) > 1:
        st.session_state[f"{_CHOSEN}.box"] = name
        st.sidebar.selectbox("Experiment", names, key=f"{_CHOSEN}.box", on_change=_pick)
    plugin = next(plugin for plugin in plugins if name in plugin.experiments)
    with st.sidebar.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        revision = registry.revision(page.experiment.name)
        st.caption(f"{literal(plugin.snapshot.path.name)}, revision {revision[:7]}")
        about = "Run the file again. Any other control also picks up your edits."
        st.button("Reload", size="small", help=about, on_click=files.retry, args=(plugin,))
    if plugin.printed:
        st.caption(f"{literal(plugin.printed)} The rest of its output is not shown.")


def show_faults(faults: Sequence[PerfcoreError]) -> None:
    for fault in faults:
        st.error(literal(str(fault)))
    if faults:
        st.button("Try again", on_click=files.retry, help="Load the files again, once mended")


def show_introduction(plugins: Sequence[Plugin], faults: Sequence[PerfcoreError]) -> None:
    set_up_page()
    badge = ("A file did not load", "red") if faults else ("No plugin loaded", "gray")
    show_heading(st.container(key="heading"), "Your code", *badge)
    st.caption("How fast should your own function or Triton kernel be, and how fast is it?")
    show_faults(faults)
    if plugins:
        other = next(iter(plugins[0].experiments))
        st.button(f"Show {literal(other)} instead", on_click=_pick, args=(other,))
    if faults:
        return
    steps, code = st.columns([2, 3], gap="large")
    with steps:
        st.markdown(
            "1. Put `@perfcore.experiment` above a function that builds the inputs. Its arguments "
            "become sliders.\n"
            "2. Mark a plain torch function as the `reference`, and each other way to compute "
            "the same result as a `variant`.\n"
            "3. Name the file when you start the app:"
        )
        st.code("perfcore --plugin swiglu.py", language=None)
        st.markdown(
            "Each variant is then checked against the reference, timed, profiled, and drawn beside "
            "its roofline and prediction. FLOPs and bytes are counted for you, and edits are "
            "picked up while the app runs.\n\n"
            "Code comes only from files named at launch, never from the browser. "
            "The repository's `docs/extending.md` has the whole API."
        )
        if not (example := _EXAMPLES / "swiglu.py").is_file():
            return
        text = example.read_text("utf-8")
        st.download_button("Download swiglu.py", text, example.name, on_click="ignore")
    code.code(text.partition("\n\n")[2], language="python")
