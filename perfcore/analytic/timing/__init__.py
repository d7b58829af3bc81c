"""The calibrated model: how long one kernel takes on one card, and why."""
