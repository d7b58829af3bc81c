"""How long a child process may work or idle. Each limit has an environment variable."""

import math
import os

from perfcore.errors import InputError, quoted

_LONGEST_S = 10**6


def _setting_s(name: str, default_s: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value_s = float(text or default_s)
    except ValueError:
        value_s = math.nan
    if not 0 < value_s <= _LONGEST_S:
        raise InputError(
            f"{name} must be a number of seconds above 0 and up to {_LONGEST_S}, got {quoted(text)}"
        )
    return value_s


def idle_s() -> float:
    """How long a worker keeps its process, and so its CUDA context, without work."""
    return _setting_s("PERFCORE_IDLE_S", 300)


def rank_s() -> float:
    """How long the ranks of a collective may be silent."""
    return _setting_s("PERFCORE_RANK_LIMIT_S", 30)


def point_s() -> float:
    """The wall time that a point may take, before its variants' set-up is added."""
    return _setting_s("PERFCORE_POINT_LIMIT_S", 300)
