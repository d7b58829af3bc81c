"""Decode attention: one new token against a contiguous or a paged cache."""

from perfcore.ui.experiment_view import show_page

show_page("Decode")
