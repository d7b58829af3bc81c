"""The Accuracy page's own views."""
