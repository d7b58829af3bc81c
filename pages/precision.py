"""Precision: what number formats and values do to speed, rounding and power."""

from perfcore.ui.experiment_view import Picture, show_page
from perfcore.ui.topics import bits, speed_and_error, watts

PICTURES = {
    "precision": [Picture("", speed_and_error.show)],
    "power": [
        Picture("", watts.show_times),
        Picture("Clock, power and energy", watts.show_readings),
    ],
}

show_page("Precision", PICTURES, {"formats": ("A number's bits", bits.show)})
