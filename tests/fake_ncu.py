"""Stands in for Nsight Compute. `install` puts it on PATH, with the answer that a test wants."""

import csv
import io
import os

from perfcore.hardware import ncu

HOPPER = (9, 0)
_SCRIPT = """#!/bin/sh
here=$(dirname "$0")
[ "$1" = --version ] && { echo 'NVIDIA (R) Nsight Compute Command Line Profiler'; exit; }
printf '%s\\n' "$@" > "$here/arguments"
while [ "$1" != --csv ]; do [ "$1" = --log-file ] && log=$2; shift; done; shift
cat "$here/answer" > "$log"
. "$here/then"
"""
_FIRST = ("ID", "Process ID", "Process Name", "Host Name", "Kernel Name", "Context", "Stream")


def kernel(name="k", ns=1000, read=0, written=0, asked=None, stored=None, **others):
    """Bytes at DRAM, and those that the SMs `asked` of L2 and `stored` there."""
    asked, stored = (read if asked is None else asked), (written if stored is None else stored)
    usual = {"hit": 50, "sectors": 16, "requests": 1, "occupancy": 80, "tensor": 0, "loads": 6}
    its = usual | others
    stall = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio".format
    return dict.fromkeys(ncu.metrics(HOPPER), 0) | {
        "Kernel Name": name,
        "gpu__time_duration.sum": ns,
        "dram__bytes_read.sum": read,
        "dram__bytes_write.sum": written,
        "lts__t_sectors_srcunit_tex_op_read.sum": asked // 32,
        "lts__t_sectors_srcunit_tex_op_write.sum": stored // 32,
        "lts__t_sectors.sum": (asked + stored) // 32,
        "lts__t_sector_hit_rate.pct": its["hit"],
        "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": its["sectors"],
        "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": its["requests"],
        "sm__warps_active.avg.pct_of_peak_sustained_active": its["occupancy"],
        "sm__maximum_warps_per_active_cycle_pct": 100,
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": its["tensor"],
        stall("long_scoreboard"): its["loads"],
        stall("wait"): 3,
        stall("selected"): 1,
    }


def answer(*kernels):
    """As `--csv --page raw` prints it under an English locale, between ncu's own lines."""
    text = io.StringIO()
    names = [*_FIRST, *sorted(ncu.metrics(HOPPER))]
    writer = csv.DictWriter(text, names, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writeheader()
    writer.writerow({"dram__bytes_read.sum": "byte", "gpu__time_duration.sum": "ns"})
    for each in kernels:
        writer.writerow({n: v if isinstance(v, str) else f"{v:,}" for n, v in each.items()})
    return (
        "==PROF== Connected to process 7 (/usr/bin/python3)\n"
        '==PROF== Profiling "k" - 0 (1/1001): 0%....50%....100% - 7 passes\n'
        f"==PROF== Disconnected from process 7\n{text.getvalue()}"
    )


def install(folder, monkeypatch):
    """Gives a function that sets its answer, and the shell commands that follow it."""
    (folder / "ncu").write_text(_SCRIPT)
    (folder / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def say(text, then=""):
        (folder / "answer").write_text(text)
        (folder / "then").write_text(then)

    return say
