"""Collectives: sharing a tensor among ranks."""

from perfcore.ui.experiment_view import Picture, show_page
from perfcore.ui.topics import nccl, ring

pictures = [
    Picture("The ring, hop by hop", ring.show),
    Picture("The GPU's own time, beside nccl-tests", nccl.show),
]
show_page("Collectives", {"collectives": pictures})
