"""Until every page is on `layout.Page`."""

import importlib

import streamlit as st

from perfcore import sources
from perfcore.hardware import local
from perfcore.ui.frame import source_picker
from perfcore.ui.frame.layout import set_up_page
from perfcore.ui.frame.messages import literal, one_line_errors
from perfcore.ui.frame.source_picker import show_store_faults, source_setting
from perfcore.ui.streamlit_compat import DeltaGenerator

__all__ = ["literal", "one_line_errors", "set_up_page", "show_store_faults", "source_setting"]

BADGES = {"live": "green", "recorded": "orange", "predicted": "gray"}


def preload() -> None:
    """Do the first page's slow imports and driver queries before a browser asks for it."""
    local.versions(local.find())
    importlib.import_module("perfcore.ui.frame.experiment_page")


def remember_source() -> None:
    source_picker.chosen(draw=False)


def show_heading(where: DeltaGenerator, title: str, badge: str, colour: str) -> None:
    st.set_page_config(page_title=f"{title} · GPU Performance Explorer")
    with where.container(horizontal=True, vertical_alignment="center"):
        st.title(title, anchor=False, width="content")
        st.markdown(f":{colour}-badge[{badge}]")


def open_page() -> sources.Source:
    set_up_page()
    source = source_picker.chosen()
    if source.kind == "live":
        show_store_faults()
    return source
