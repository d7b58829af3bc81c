"""Until its callers import `jobs`."""

from perfcore.ui.frame.jobs import Jobs

Measuring = Jobs
