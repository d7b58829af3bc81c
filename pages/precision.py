"""Precision: what number formats and values do to speed, error and power."""

from perfcore.ui.topics import bits, tabs

tabs.show("Precision", after={"formats": ("A number's bits", bits.show)})
