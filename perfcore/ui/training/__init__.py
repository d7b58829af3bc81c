"""The Training page's two views: one step, and a whole run."""
