"""Journeys in a real browser. They share one server, started as a user starts it."""
