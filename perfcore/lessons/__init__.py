"""Lessons: a guess first, then the roofline, the prediction and the measurement."""
