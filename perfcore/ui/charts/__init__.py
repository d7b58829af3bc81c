"""The charts that all pages draw with."""
