"""Your code: the experiments of the files that `--plugin` named at launch."""

import streamlit as st

from perfcore.plugins import files
from perfcore.ui import experiment_view, your_code
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.messages import as_text
from perfcore.ui.frame.tabs import Tabs

with st.spinner("Loading your code"):
    plugins, faults = files.refresh(files.launched())

by_name = {name: plugin for plugin in plugins for name in plugin.experiments}
labels = {name: name for name in by_name}
tabs = Tabs(your_code.SETTING, labels, menu=True, complete=not faults) if labels else None
if tabs is None or tabs.missing:  # an edit may have broken the one that was on screen
    your_code.show_introduction(plugins, faults)
    st.stop()

plugin = by_name[tabs.chosen]
experiment = plugin.experiments[tabs.chosen]
summary = as_text(experiment.summary.removesuffix("."))
page = ExperimentPage(experiment, as_text(tabs.chosen), f"{summary}.", tabs=tabs)
page.controls.keep_in_link(tabs.setting, tabs.chosen, "" if len(labels) > 1 else tabs.first)
your_code.show_file(plugin, tabs.chosen)
your_code.show_faults(faults)
experiment_view.show(page)
