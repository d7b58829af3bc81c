"""The parts of the Your code page: a plugin's file and faults, and how to add one."""

from collections.abc import Sequence

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.experiments import registry
from perfcore.plugins import files
from perfcore.plugins.offered_models import EXAMPLES
from perfcore.plugins.plugin import Plugin
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import literal
from perfcore.ui.frame.tabs import open_tab

SETTING = "experiment"


def show_file(plugin: Plugin, name: str) -> None:
    with st.sidebar.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        revision = registry.revision(plugin.experiments[name].name)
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
    question = "How fast should your own function or Triton kernel be, and how fast is it?"
    page = Page("your_code", "Your code", question, has_source=False)
    page.cite(Origin("failed", "A file did not load") if faults else Origin("", "No plugin loaded"))
    show_faults(faults)
    if plugins:
        other = next(iter(plugins[0].experiments))
        st.button(f"Show {literal(other)} instead", on_click=open_tab, args=(SETTING, other))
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
            "The repository's `docs/reference/plugins.md` has the whole API."
        )
        if not (example := EXAMPLES / "swiglu.py").is_file():
            return
        text = example.read_text("utf-8")
        st.download_button("Download swiglu.py", text, example.name, on_click="ignore")
    code.code(text.partition("\n\n")[2], language="python")
