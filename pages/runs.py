"""Runs: what has been measured, and any run against another."""

import streamlit as st

from perfcore.hardware import local
from perfcore.results.compare import DEFAULT_THRESHOLD
from perfcore.ui.frame import shell
from perfcore.ui.frame.controls import Controls, Fractional
from perfcore.ui.runs import comparing, listing
from perfcore.ui.runs.shelf import Shelf, show_errors

THRESHOLD = Fractional(
    "threshold",
    "Threshold (%)",
    100 * DEFAULT_THRESHOLD,
    "How much slower a case may be before it counts as a regression",
    high=1000,
    low=0,
)

with shell.one_line_errors():
    shell.set_up_page()
    shell.remember_source()
    shelf = Shelf()
    shell.show_store_faults(shelf.problem)
    heading, tabs = st.container(key="heading").columns([3, 1], vertical_alignment="center")
    st.caption("What changed between two runs, and is it more than noise?")
    show_errors()

    controls = Controls("runs", local.cpu())
    with tabs.container(horizontal_alignment="right"):
        view = controls.tabs("view", {"compare": "Compare", "list": "All runs"})
    a, b = shelf.choose(controls)
    badge = f"{b.kind.capitalize()} against {a.kind}" if view == "compare" else "History"
    shell.show_heading(heading, "Runs", badge, "gray")
    if view == "compare":
        (threshold_percent,) = controls.numbers(THRESHOLD)
        comparison = comparing.comparison_of(shelf, a, b, threshold_percent / 100)
        overlays = comparing.choose_overlay(comparison, controls)
    shelf.uploader(controls)
    controls.finish()

    if view == "compare":
        comparing.show(comparison, overlays)
    else:
        listing.show(shelf, controls)
