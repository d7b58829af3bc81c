"""Memory: bandwidth and latency at each level, and how threads should read it."""

from perfcore.ui.topics import tabs

tabs.show("Memory")
