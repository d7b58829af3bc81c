"""Collectives: sharing a tensor among ranks."""

from perfcore.ui.topics import tabs

tabs.show("Collectives")
