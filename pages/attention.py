"""Attention: peak memory and time against sequence length."""

from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.sweeps import declared_sweep
from perfcore.ui.attention import intensity, online_softmax
from perfcore.ui.experiment_view import Picture, show_page, sweep_axis
from perfcore.ui.frame.view import View


def show_intensity(view: View) -> None:
    sweep = declared_sweep(ATTENTION, view.focus[0].case.params, "seq", view.source.device)
    intensity.show(view, sweep, sweep_axis(ATTENTION, sweep))


PICTURES = [
    Picture("Arithmetic intensity", show_intensity),
    Picture("The online softmax, step by step", online_softmax.show),
]

show_page("Attention", {"attention": PICTURES})
