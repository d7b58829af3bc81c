"""Nsight Compute's command line: where it is, what it is asked for, and how its answer reads."""

import csv
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from perfcore.errors import PerfcoreError
from perfcore.hardware.device import Device

MOST_KERNELS = 1000  # of one call. Each is run several times, after its memory has been saved
MISSING = (
    "Nsight Compute is not installed: there is no `ncu` on PATH or in the CUDA toolkit's folders. "
    "Install the toolkit's `cuda-nsight-compute` package, or `nsight-compute` from conda-forge"
)
_REMEDIES = {
    "ERR_NVGPUCTRPERM": "the driver lets only administrators read GPU counters (ERR_NVGPUCTRPERM). "
    "Put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a file in /etc/modprobe.d and "
    "reboot, or run perfcore as root. A container also needs `--cap-add SYS_ADMIN`",
    "driver resource was unavailable": "another program holds the GPU's counters. If it is DCGM, "
    "run `dcgmi profile --pause`",
    "LibraryNotLoaded": "Nsight Compute cannot load the driver's profiling library "
    "(LibraryNotLoaded). Use a version that suits the driver, outside a sandbox such as gVisor",
}
_USUAL_PLACES = ("usr/local/cuda/bin/ncu", "opt/nvidia/nsight-compute/*/ncu")
_SECTOR_BYTES = 32
_WITHOUT_DRAM = ((8, 7), (11, 0), (12, 1))  # they share the host's memory, which has no counters

# Why a warp could not issue its next instruction, under Nsight Compute's names.
STALLS = {
    "long_scoreboard": "a load from global memory",
    "short_scoreboard": "shared memory or a special function",
    "lg_throttle": "room in the queue of global loads and stores",
    "mio_throttle": "room in the queue of shared-memory and special-function instructions",
    "tex_throttle": "room in the texture unit's queue",
    "math_pipe_throttle": "a busy arithmetic unit",
    "gmma": "the tensor cores' asynchronous products",
    "wait": "the fixed latency of the instruction before",
    "barrier": "the block's other warps, at a barrier",
    "membar": "a memory fence",
    "not_selected": "their turn, as other warps were ready too",
    "branch_resolving": "a branch's target",
    "no_instruction": "the instruction cache",
    "imc_miss": "the constant cache",
    "dispatch_stall": "the dispatcher",
    "drain": "their last stores, before they exit",
    "sleeping": "the end of a sleep or a yield",
    "misc": "the hardware, for various reasons",
}
_ISSUING = "selected"


@cache
def _is_nsight_compute(path: str) -> bool:
    """npm-check-updates installs an `ncu` too."""
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"Nsight Compute" in said.stdout


def find() -> str | None:
    toolkit = os.environ.get("CUDA_HOME")
    places = ["ncu", *([f"{toolkit}/bin/ncu"] if toolkit else [])]
    places += [str(p) for glob in _USUAL_PLACES for p in sorted(Path("/").glob(glob), reverse=True)]
    return next(filter(_is_nsight_compute, filter(None, map(shutil.which, places))), None)


def why_unavailable(device: Device) -> str | None:
    if not device.is_gpu:
        return "counters need an NVIDIA GPU"
    return None if find() else MISSING


def _fields(capability: tuple[int, int]) -> dict[str, tuple[str, float]]:
    """Each figure of a kernel: its metric on this architecture, and the factor to its base unit."""
    dram = "dram__bytes_op" if capability[0] == 12 else "dram__bytes"
    tensor = "sm__pipe_tensor_cycles_active" + "_v2" * (capability == (8, 9))
    fields = {
        "time_s": ("gpu__time_duration.sum", 1e-9),
        "dram_read_bytes": (f"{dram}_read.sum", 1),
        "dram_written_bytes": (f"{dram}_write.sum", 1),
        "l2_read_bytes": ("lts__t_sectors_srcunit_tex_op_read.sum", _SECTOR_BYTES),  # by the SMs
        "l2_written_bytes": ("lts__t_sectors_srcunit_tex_op_write.sum", _SECTOR_BYTES),
        "l2_sectors": ("lts__t_sectors.sum", 1),
        "l2_hit_share": ("lts__t_sector_hit_rate.pct", 0.01),
        "load_sectors": ("l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", 1),
        "load_requests": ("l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum", 1),
        "achieved_occupancy_share": ("sm__warps_active.avg.pct_of_peak_sustained_active", 0.01),
        "theoretical_occupancy_share": ("sm__maximum_warps_per_active_cycle_pct", 0.01),
        "tensor_core_share": (f"{tensor}.avg.pct_of_peak_sustained_elapsed", 0.01),
    }
    has_dram = capability not in _WITHOUT_DRAM
    return {name: each for name, each in fields.items() if has_dram or "dram" not in name}


def _stall_metrics(capability: tuple[int, int]) -> dict[str, str]:
    has = {"gmma": capability[0] == 9, "imc_miss": capability[0] < 10}
    names = [name for name in (*STALLS, _ISSUING) if has.get(name, True)]
    return {n: f"smsp__average_warps_issue_stalled_{n}_per_issue_active.ratio" for n in names}


def metrics(capability: tuple[int, int]) -> list[str]:
    """One that the chip lacks would fail the whole run."""
    own = [metric for metric, _ in _fields(capability).values()]
    return [*own, *_stall_metrics(capability).values()]


def command(ncu: str, capability: tuple[int, int], log: Path, program: Sequence[str]) -> list[str]:
    """Reads the kernels that `program` launches between cudaProfilerStart and cudaProfilerStop."""
    options = {
        "config-file": "off",  # a user's own could change any of these
        "target-processes": "application-only",  # and not its compilers
        "profile-from-start": "off",
        "launch-count": str(MOST_KERNELS + 1),
        "replay-mode": "kernel",
        "cache-control": "all",  # every kernel starts on empty caches, as our counts assume
        "clock-control": "none",  # others may be using the card, and a crash would leave it slow
        "metrics": ",".join(metrics(capability)),
        "page": "raw",
        "print-units": "base",
        "log-file": str(log),
    }
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    return [ncu, *words, "--csv", *program]


def raise_if_refused(output: str) -> None:
    """For what would stop every other kernel's counters too."""
    for sign, remedy in _REMEDIES.items():
        if sign in output:
            raise PerfcoreError(remedy)


def is_advice(message: str) -> bool:
    """Whether it is one of our own, which hold Markdown, and not a program's words."""
    return message in (MISSING, *_REMEDIES.values())


def errors(output: str) -> list[str]:
    lines = (line for line in output.splitlines() if line.startswith("==ERROR=="))
    return list(filter(None, (line.removeprefix("==ERROR==").strip() for line in lines)))


def _number(cell: str | None) -> float | None:
    """A counter that could not be read is `n/a` or `nan`."""
    try:
        value = float((cell or "").replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value < float("inf") else None


def kernels(output: str, capability: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """The raw page is a line of names, a line of units, and a line for each launch."""
    table = [line for line in output.splitlines() if line.startswith('"')]
    for row in list(csv.DictReader(table))[1:]:
        kernel: dict[str, Any] = {"name": row.get("Kernel Name") or ""}
        for name, (metric, factor) in _fields(capability).items():
            value = _number(row.get(metric))
            kernel[name] = value if value is None else value * factor
            if value is not None and isinstance(factor, int):
                kernel[name] = round(kernel[name])
        warps = {n: _number(row.get(m)) or 0 for n, m in _stall_metrics(capability).items()}
        every = sum(warps.values())
        stalled = {n: round(w / every, 4) for n, w in warps.items() if w and n != _ISSUING}
        yield kernel | {"stall_shares": stalled}  # of the cycles that warps are resident
