"""The Training page's views: one step, the settings that fit, and a whole run."""
