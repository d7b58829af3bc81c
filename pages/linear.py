"""Quantised weights: a linear layer's time against the tokens that share each weight."""

from perfcore.ui.experiment_view import show_page

show_page("Int8 and int4")
