"""Uploaded run files are parsed in a child process, where they stall no other viewer."""

import os
import threading

from perfcore import units
from perfcore.experiments import registry
from perfcore.processes.child import Child, Report
from perfcore.results import run_files
from perfcore.results.run_tables import Declared
from perfcore.results.runs import Contents

_MOST_MEMORY_BYTES = 2 * 10**9
readers = threading.Semaphore(2)  # of any kind of upload; reading takes memory and processors


def declared_parameters() -> Declared:
    return {name: [p.name for p in each.params] for name, each in registry.everything().items()}


def parse(report: Report, data: bytes, name: str, declared: Declared) -> Contents:
    """In the child."""
    os.nice(10)  # pages and timings come first
    return run_files.parse(data, name, declared)


def read_run(data: bytes, name: str) -> Contents:
    child = Child(__name__)

    def why_stop() -> str | None:
        too_large = child.memory_bytes > _MOST_MEMORY_BYTES
        return f"reading {name} took over {units.size(_MOST_MEMORY_BYTES)}" if too_large else None

    with readers, child:
        declared = declared_parameters()
        contents: Contents = child.call("parse", data, name, declared, why_stop=why_stop)
    return contents
