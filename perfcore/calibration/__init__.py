"""Calibrating a card: measuring its probes, and fitting its constants to them."""
