"""Your code: the experiments of the files that `--plugin` named at launch."""

import streamlit as st

from perfcore.plugins import files
from perfcore.ui import your_code
from perfcore.ui.frame import experiment_view
from perfcore.ui.frame.experiment_controls import as_text
from perfcore.ui.frame.page import Page

with st.spinner("Loading your code"):
    plugins, faults = files.refresh(files.launched())

if experiment := your_code.chosen(plugins, faults):
    summary = as_text(experiment.summary.removesuffix("."))
    page = Page(experiment, as_text(str(experiment.name)), f"{summary}.")
    your_code.show_picker(page, plugins)
    your_code.show_faults(faults)
    experiment_view.show(page)
else:
    your_code.show_introduction(plugins, faults)
