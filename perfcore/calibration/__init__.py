"""Fitting a card's constants, and choosing the calibration that its predictions use."""
