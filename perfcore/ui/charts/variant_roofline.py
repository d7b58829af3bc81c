"""Moved to roofline.py."""

from perfcore.ui.charts.roofline import variant_roofline

__all__ = ["variant_roofline"]
