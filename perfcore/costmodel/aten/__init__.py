"""The one table from an ATen call to its kernel, FLOPs and bytes, for traces and users' code."""
