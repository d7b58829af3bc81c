"""The Profiler page: the built-in profiles, and traces that a viewer brings."""
