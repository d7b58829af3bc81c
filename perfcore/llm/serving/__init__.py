"""A seeded simulation of serving, driven by predicted step times."""
