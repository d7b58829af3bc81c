"""Collectives: sharing a tensor among ranks."""

from perfcore.ui.experiment_view import Picture, show_page
from perfcore.ui.topics import ring

show_page("Collectives", {"collectives": [Picture("The ring, hop by hop", ring.show)]})
