"""Execution: what launches and branches cost."""

from perfcore.ui.experiment_view import Picture, show_page
from perfcore.ui.topics import scaling

show_page("Execution", {"overhead": [Picture("One size scaled at a time", scaling.show)]})
