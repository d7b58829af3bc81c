"""OLD: to be deleted."""

from perfcore.results.calibrations import constant_records, named

__all__ = ["constant_records", "named"]
