"""Memory: bandwidth and latency at each level, and how threads should read it."""

from perfcore.ui.experiment_view import Picture, show_page
from perfcore.ui.topics import warp

show_page("Memory", {"coalescing": [Picture("One warp's read", warp.show)]})
