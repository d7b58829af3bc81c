"""Environment variables that change a timing or a result, and what a child process does with each.

Libraries read most of them once, as they load, so they are removed before a child starts. Those
that state a quota or describe the machine are kept, and `perfcore doctor` names both kinds.
"""

import os
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


class Rule(NamedTuple):
    """An entry of environment.toml."""

    patterns: list[str]
    effect: str
    kept: bool = False


class Variable(NamedTuple):
    name: str
    value: str
    rule: Rule


# These match a rule's pattern, but only describe the installation.
_HARMLESS = ("TORCHINDUCTOR_CACHE_DIR", "NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT_DIR")
# One compile at a time needs no pool of processes, which would take seconds to start.
_OWN = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}

_TABLE = tomllib.loads(Path(__file__).with_name("environment.toml").read_text("utf-8"))
RULES = [Rule(**rule) for rule in _TABLE["rules"]]


def _rule(name: str) -> Rule | None:
    matching = (r for r in reversed(RULES) if any(fnmatchcase(name, p) for p in r.patterns))
    return None if name in _HARMLESS else next(matching, None)


def variables() -> list[Variable]:
    """Those that are set in this process."""
    settings = sorted(os.environ.items())
    return [Variable(name, value, rule) for name, value in settings if (rule := _rule(name))]


def for_child() -> dict[str, str]:
    removed = {each.name for each in variables() if not each.rule.kept}
    return {name: value for name, value in os.environ.items() if name not in removed} | _OWN
