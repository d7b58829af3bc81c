"""The Overview page's own views."""
