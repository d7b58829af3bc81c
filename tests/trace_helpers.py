"""Small traces, written event by event."""

import io
import itertools
import json
from pathlib import Path

from perfcore.traces.reader import read
from perfcore.traces.report import Run

SHARED = Path(__file__).parents[2] / "shared" / "data" / "traces"
H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "computeMajor": 9}
BF16, FP32 = "c10::BFloat16", "float"
POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float>>(int)"

_correlations = itertools.count(1)


def event(category, name, ts, dur, tid=1, pid=9, **args):
    fields = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
    return fields | {"ts": ts, "dur": dur, "args": args}


def kernel(ts, dur, name="k", tid=7, category="kernel", **args):
    return event(category, name, ts, dur, tid, 0, **args)


def shapes(*arguments, dtype=BF16, strides=None):
    """A list is a tensor's sizes, a pair is sizes and a type, and text is a scalar's value."""
    pairs = [
        ([], "Scalar") if isinstance(a, str) else a if isinstance(a, tuple) else (a, dtype)
        for a in arguments
    ]
    return {
        "Input Dims": [sizes for sizes, _ in pairs],
        "Input type": [kind for _, kind in pairs],
        "Concrete Inputs": [a if isinstance(a, str) else "" for a in arguments],
    } | ({"Input Strides": strides} if strides else {})


def launch(operator, at, start, dur, name="k", args=None, **work):
    """An operator of 3 µs, its launch call, and the GPU work."""
    correlation = next(_correlations)
    return [
        event("cpu_op", operator, at, 3, **(args or {})),
        event("cuda_runtime", "cudaLaunchKernel", at + 1, 1, correlation=correlation),
        kernel(start, dur, name, correlation=correlation, **work),
    ]


def back_to_back(*calls):
    """(operator, arguments, kernel, µs) for each, all launched before the first starts."""
    events, start = [], 10 * len(calls)
    for number, (operator, args, name, dur) in enumerate(calls):
        events += launch(operator, 10 * number, start, dur, name, args)
        start += dur
    return events


def document(events, device=H100, **metadata):
    listed = {"deviceProperties": [device]} if device else {}
    return json.dumps({**listed, **metadata, "traceEvents": events}).encode()


def trace_of(content, label="t.json"):
    return read(io.BytesIO(content if isinstance(content, bytes) else document(content)), label)


def report_of(*contents, gpu=None):
    run = Run([trace_of(content, f"t{n}.json") for n, content in enumerate(contents)])
    return run.report(run.label_of(None), gpu)


def by_name(rows):
    return {row["name"]: row for row in rows}
