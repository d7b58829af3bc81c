"""Moved to attention/intensity.py."""

from perfcore.ui.attention.intensity import show as show_intensity

__all__ = ["show_intensity"]
