"""The trace reader's speed and memory: `python benchmarks/traces.py TRACE.json.gz [HTA_PYTHON]`.

HTA_PYTHON is an interpreter that has HolisticTraceAnalysis. Each reading runs in a fresh process,
in turns, and is timed from the file to the tables, imports aside.
"""

import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from perfcore import units
from perfcore.errors import InputError
from perfcore.traces.reader import read_path
from perfcore.traces.unpack import MAX_UNPACKED_BYTES

_TURNS = 5
_IDS = ("correlation", "External id", "Ev Idx")
# The rusage peak would include that of this process, which it inherits.
_TIMED = """
import re, sys, time
{imports}
path, started = sys.argv[1], time.perf_counter()
{work}
peak_kib = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - started, int(peak_kib) * 1024)
"""
_OURS = _TIMED.format(
    imports="from pathlib import Path\n"
    "from perfcore.traces.reader import read_path\n"
    "from perfcore.traces.report import Run",
    work="run = Run([read_path(Path(path))])\nrun.report(run.label_of(None))",
)
_BARE = _TIMED.format(imports="import gzip, json", work="json.loads(gzip.open(path).read())")
_HTA = _TIMED.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    work="analysis = TraceAnalysis(trace_files={0: path}, trace_dir='/')\n"
    "analysis.get_temporal_breakdown(visualize=False)\n"
    "analysis.get_gpu_kernel_breakdown(visualize=False)",
)


def _run(python: str, program: str, path: Path) -> tuple[float, float]:
    command = [python, "-c", program, str(path.resolve())]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    time_s, peak_bytes = map(float, output.split()[-2:])
    return time_s, peak_bytes


def _shifted(event: dict[str, Any], later_us: int, ids: int) -> dict[str, Any]:
    moved = event | ({"ts": event["ts"] + later_us} if "ts" in event else {})
    args = {key: v + ids if key in _IDS else v for key, v in event.get("args", {}).items()}
    return moved | ({"args": args} if args else {})


def repeat(source: Path, times: int, target: Path) -> int:
    """Write the run `times` over, one after another, and return its unpacked size."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events = trace.pop("traceEvents")
    span_us = round(read_path(source).end_ns / 1000) + 1
    with gzip.open(target, "wb", compresslevel=1) as file:
        file.write(f'{json.dumps(trace)[:-1]}, "traceEvents": ['.encode())
        for turn in range(times):
            texts = (json.dumps(_shifted(e, turn * span_us, turn * 10**8)) for e in events)
            file.write((("," if turn else "") + ",\n".join(texts)).encode())
        file.write(b"]}")
        return file.tell()


def _refusal_s(folder: Path) -> float:
    member = gzip.compress(b" " * 10**8)
    bomb = folder / "bomb.json.gz"
    bomb.write_bytes(gzip.compress(b'{"traceEvents": [') + member * (MAX_UNPACKED_BYTES // 10**7))
    started = time.perf_counter()
    try:
        read_path(bomb)
    except InputError:
        return time.perf_counter() - started
    raise AssertionError("it was not refused")


def main(source: Path, hta_python: str | None) -> None:
    readers = {"ours": (sys.executable, _OURS), "gunzip and json.loads": (sys.executable, _BARE)}
    if hta_python:
        readers["HolisticTraceAnalysis"] = (hta_python, _HTA)
    turns = [[_run(*reader, source)[0] for reader in readers.values()] for _ in range(_TURNS)]
    medians_s = [statistics.median(times_s) for times_s in zip(*turns, strict=True)]
    for name, time_s in zip(readers, medians_s, strict=True):
        print(f"{name}: {units.duration(time_s)}, {time_s / medians_s[0]:.1f}× ours")
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 12, 48):
            size_bytes = repeat(source, times, path := Path(folder, "longer.json.gz"))
            time_s, peak_bytes = sorted(_run(sys.executable, _OURS, path) for _ in range(3))[1]
            print(
                f"{times} runs long, {units.size(size_bytes)}: {units.duration(time_s)}, "
                f"{units.duration(time_s / times)} a run; peak memory {units.size(peak_bytes)}, "
                f"{peak_bytes / size_bytes:.2f}× the unpacked size"
            )
        refusal = units.duration(_refusal_s(Path(folder)))
        print(f"a gzip ten times past the limit is refused in {refusal}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), next(iter(sys.argv[2:]), None))
