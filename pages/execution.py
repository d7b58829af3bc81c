"""Execution: what launches and branches cost."""

from perfcore.ui.topics import tabs

tabs.show("Execution")
