"""The memory and cores that this process may use: the machine's, less cgroup and Slurm limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")
# By cgroup version: the limit, the usage, and the prefix of memory.stat's totals.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


class Limit(NamedTuple):
    amount: float  # bytes or cores
    origin: str  # "machine", "affinity", "cgroup v1", "cgroup v2" or "Slurm"
    used: float = 0


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's cgroup, and of each one above it.

    A limit on any of them binds: Slurm sets it on the job, and runs the task two levels down.
    """
    with suppress(OSError):
        memberships = [line.split(":", 2) for line in (_PROC / "cgroup").read_text().splitlines()]
        paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
        for line in (_PROC / "mountinfo").read_text().splitlines():
            fields = line.split()
            root, mount, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
            if kind == "cgroup2":
                version, path = 2, paths.get("")
            elif kind == "cgroup" and controller in fields[-1].split(","):
                version, path = 1, paths.get(controller)
            else:
                continue
            if path and path.is_relative_to(root):  # a container mounts only its own subtree
                own = path.relative_to(root)
                yield from ((version, mount / each) for each in (own, *own.parents))


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _memory_limits() -> Iterator[Limit]:
    machine = psutil.virtual_memory()
    yield Limit(machine.total, "machine", machine.total - machine.available)
    for version, folder in _cgroups("memory"):
        limit_file, usage_file, prefix = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):  # where there is no limit, no file or "max"
            limit_bytes, used_bytes = int((folder / limit_file).read_text()), 0
            with suppress(OSError, KeyError):  # a sandbox may give the limit alone
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel drops the page cache before it kills anything.
                cache_bytes = sum(int(stat[f"{prefix}{age}active_file"]) for age in ("", "in"))
                used_bytes = int((folder / usage_file).read_text()) - cache_bytes
            yield Limit(limit_bytes, f"cgroup v{version}", used_bytes)
    # A cluster without cgroups polls a job's memory, and kills it when it is over.
    if mib := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        yield Limit(mib * 2**20, "Slurm")


def _core_limits() -> Iterator[Limit]:
    yield Limit(psutil.cpu_count() or 1, "machine")
    if hasattr(os, "sched_getaffinity"):  # a cpuset shows here
        yield Limit(len(os.sched_getaffinity(0)), "affinity")
    for version, folder in _cgroups("cpu"):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(OSError, ValueError):
            words = [word for name in files for word in (folder / name).read_text().split()]
            quota_us, period_us = map(int, words)
            if quota_us > 0:  # v1 writes -1 for none
                yield Limit(quota_us / period_us, f"cgroup v{version}")
    if allotted := _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        yield Limit(allotted, "Slurm")


def memory() -> Limit:
    return min(_memory_limits(), key=lambda limit: limit.amount)


def cores() -> Limit:
    return min(_core_limits(), key=lambda limit: limit.amount)


def available_bytes() -> int:
    """What can be allocated now without swapping or being killed."""
    return max(0, int(min(limit.amount - limit.used for limit in _memory_limits())))


def timing_threads(usual: int) -> int:
    """Threads that share a core with the web server or a browser stall all the others."""
    return max(1, min(usual, int(cores().amount)) // 2)
