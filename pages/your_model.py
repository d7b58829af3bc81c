"""Your model: a step of any PyTorch model, predicted, measured and improved."""

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.plugins.model_file import open_model
from perfcore.plugins.offered_models import offered
from perfcore.ui.frame.tabs import Tabs
from perfcore.ui.your_model import page, views

models, faults = offered()
labels = {name: f"{name} (example)" if each.is_example else name for name, each in models.items()}
tabs = Tabs("function", labels, menu=True, complete=not faults)
if tabs.missing:  # an edit has broken the one that was on screen
    page.show_faults(tabs, faults)
try:
    with st.spinner("Loading the model's file"):
        model = open_model(models[tabs.chosen].target)
except PerfcoreError as error:
    page.show_faults(tabs, [error])

views.show(page.ModelPage(model, models[tabs.chosen], tabs, faults))
