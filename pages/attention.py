"""Attention: peak memory and time against sequence length."""

from perfcore.ui.attention import intensity, online_softmax
from perfcore.ui.experiment_view import Picture, show_page

PICTURES = [
    Picture("Arithmetic intensity", intensity.show),
    Picture("The online softmax, step by step", online_softmax.show),
]
show_page("Attention", {"attention": PICTURES})
