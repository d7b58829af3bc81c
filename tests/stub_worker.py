"""A worker without torch, which starts at once. A point's `m` says what it does."""

import os
import time

from perfcore.results.types import Measurement, Profile

ENDLESS, DIES_WHILE_TIMED, HOARDS = 701, 702, 703


def time_point(report, point, device):
    report("timing")
    size = point.params.get("m")
    if size == DIES_WHILE_TIMED and "triton" in point.variants:
        os._exit(3)
    hoard = b"x" * 2**27 if size == HOARDS else b""
    if hoard or size == ENDLESS:
        time.sleep(600)
    own = {"pid": os.getpid()}
    return [
        Measurement(point.experiment, name, point.params, point.load, "ok", time_s=1.0, details=own)
        for name in point.variants
    ]


def inherited(report):
    return dict(os.environ)


def profile_point(report, point, device):
    return [Profile(point.experiment, name, point.params, ["kernel"]) for name in point.variants]
