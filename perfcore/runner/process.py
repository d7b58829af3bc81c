"""OLD: import from perfcore.processes.child."""

from perfcore.processes.child import Child, ChildDiedError

__all__ = ["Child", "ChildDiedError"]
