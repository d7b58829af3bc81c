"""Runs for the tests of history and comparison."""

import json
import resource
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from perfcore.hardware.device import Device
from perfcore.results import run_files
from perfcore.results.store import Scope, versions_key
from perfcore.results.types import Measurement

STORED = Path(__file__).with_name("stored")
CARD = Device("cuda", "card", 1, uuid="GPU-a")
VERSIONS = {"torch": "1"}
SCOPE = Scope("matmul", "rev", "GPU-a", versions_key(VERSIONS))
HOSTILE = "=1+1 ![x](//example.invalid/x) </script><b>|'; DROP TABLE runs"


def timed(m=1, time_s=1.0, **changes):
    taken = Measurement("matmul", "torch", {"m": m}, "burst", "ok", timing="graph", time_s=time_s)
    return replace(taken, **changes)


def add(store, *results, versions=VERSIONS, revision="rev"):
    store.add(CARD, versions, revision, results)


def run_file(*results, **about):
    rows = [asdict(result) for result in results]
    document = {"format_version": 1, "device": asdict(CARD), "versions": VERSIONS, "rows": rows}
    return json.dumps(document | about).encode()


def run_of(*results, **about):
    return run_files.parse(run_file(*results, **about), "run.json")


@contextmanager
def file_size_limit(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
