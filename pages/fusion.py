"""Fusion: the same arithmetic as many kernels or as one, and computed once or twice."""

from perfcore.ui.experiment_view import show_page

show_page("Fusion")
