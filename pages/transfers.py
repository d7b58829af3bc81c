"""Transfers: copies to and from the host, and when the GPU repays them."""

from perfcore.ui.topics import tabs

tabs.show("Transfers")
