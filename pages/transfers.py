"""Transfers: copies to and from the host, and when the GPU repays them."""

from perfcore.ui.experiment_view import show_page

show_page("Transfers")
