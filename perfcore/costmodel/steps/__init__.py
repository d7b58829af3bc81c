"""A whole step as a list of ATen calls: its time, its memory, and changes to it."""
