"""Convolution and normalisation: what each costs in NCHW and in channels_last."""

from perfcore.ui.experiment_view import show_page

show_page("Convolution")
