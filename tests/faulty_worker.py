"""The real worker, with a matmul that can be told to go wrong.

A point names its fault by its `k`, from `FAULTS`. Only the variant `triton` has the fault: on a CPU
it stands for a second variant, and is `torch.mm` too.
"""

import ctypes
import subprocess
import time
from dataclasses import asdict, replace
from unittest.mock import patch

import torch
from faults import FAULTS, limit_s

from perfcore.errors import PerfcoreError
from perfcore.experiments.spec import Experiment
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.runner import limits, worker
from perfcore.workloads.matmul import Matmul

_ASSERT = "CUDA error: device-side assert triggered"
_poisoned = []


class Poisonable(Device):
    """A CPU that, once poisoned, takes a GPU's paths, on which every CUDA call fails."""

    is_gpu = property(lambda self: self.kind == "cuda" or bool(_poisoned))


def _poison():
    def fail():
        raise torch.AcceleratorError(_ASSERT)

    _poisoned.append(True)
    torch.cuda.synchronize = fail
    fail()


def _chatter(report):
    while True:
        report("compiling the endless kernel")
        time.sleep(0.01)


def _compile_for_ever(report):
    """Like ninja's, this compiler has a process group of its own."""
    subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], process_group=0)
    report("compiling the endless kernel")
    time.sleep(600)


def _hoard():
    return torch.empty(2**31, dtype=torch.uint8)


def _strike(fault, product, report):
    match fault:
        case "sync":
            return product * product[0, 0].ne(1e9).item()
        case "assert":
            return product[torch.full((1,), 10**6, device=product.device)]
        case "segfault":
            ctypes.string_at(0)
        case "chatter":
            _chatter(report)
        case "compiler":
            _compile_for_ever(report)
        case "poison":
            _poison()
        case "hoard":
            _hoard()
    return product


def _run(function, report, point, device, fault=None):
    named = {k: name for name, k in FAULTS.items()}.get(point.params.get("k"))

    def bind(self, inputs):
        own = fault or (named if self.variant == "triton" else None)
        return lambda: _strike(own, torch.mm(*inputs), report)

    Matmul.bind, limits.point_s = bind, limit_s
    Experiment.why_unsupported = lambda experiment, case: None
    return function(report, point, Poisonable(**asdict(device)))


def time_point(report, point, device, fault=None):
    return _run(worker.time_point, report, point, device, fault)


def profile_point(report, point, device):
    return _run(worker.profile_point, report, point, device)


def allocator_share(report):
    return torch.cuda.get_per_process_memory_fraction()


def select_among_others(report, device):
    """Why `device` is refused where the driver has another card at its index."""
    others = (replace(device, uuid="GPU-other"),)
    with patch.object(local, "gpus", lambda: others):
        try:
            return worker._select_gpu(device)
        except PerfcoreError as error:
            return str(error)
