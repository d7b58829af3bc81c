"""Inference: predicted speed and memory of a model, and serving it under load."""

from perfcore.llm.configs.stand_in import with_layers
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.messages import one_line_errors
from perfcore.ui.inference import (
    batching,
    cards,
    cheapest,
    latency,
    layers,
    load,
    paging,
    speculation,
    speed,
)
from perfcore.ui.model_picker import pick_model
from perfcore.ui.model_plan import Plan

VIEWS = {
    "speed": ("Speed", speed.show),
    "load": ("Under load", load.show),
    "cheapest": ("Cheapest", cheapest.show),
    "layers": ("Layers", layers.show),
    "cards": ("Cards", cards.show_catalogue),
    "parallel": ("Tensor parallel", cards.show_parallel),
    "batching": ("Batching", batching.show),
    "paging": ("Paged cache", paging.show),
    "speculation": ("Speculation", speculation.show),
    "latency": ("Latency", latency.show),
}

page = Page("inference", "Inference", "How fast will this model answer, and how many at once?")
page.predict_for_a_gpu()
view = page.controls.tabs("view", {name: label for name, (label, _) in VIEWS.items()})
loaded = pick_model(page.controls)
plan = Plan(page, loaded and with_layers(loaded))
with one_line_errors():
    VIEWS[view][1](plan)
