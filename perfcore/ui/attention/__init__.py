"""The Attention page's own views."""
