"""Moved to attention/online_softmax.py."""

from perfcore.ui.attention.online_softmax import show

__all__ = ["show"]
