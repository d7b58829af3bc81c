"""Inference: predicted speed and memory of a model, and a simulation of serving it."""

from perfcore.ui.frame.planning import Planning
from perfcore.ui.frame.shell import one_line_errors
from perfcore.ui.inference import batching, cards, latency, layers, paging, speculation, speed

VIEWS = {
    "speed": ("Speed", speed.show),
    "layers": ("Layers", layers.show),
    "cards": ("Cards", cards.show_catalogue),
    "parallel": ("Tensor parallel", cards.show_parallel),
    "batching": ("Batching", batching.show),
    "paging": ("Paged cache", paging.show),
    "speculation": ("Speculation", speculation.show),
    "latency": ("Latency", latency.show),
}

plan = Planning("inference", "Inference", "How fast will this model answer, and how many at once?")
view = plan.controls.tabs("view", {name: label for name, (label, _) in VIEWS.items()})
plan.pick_model()
with one_line_errors():
    VIEWS[view][1](plan)
