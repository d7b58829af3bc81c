"""Properties of the repair path. PERFCORE_FUZZ_EXAMPLES=50000 turns them into a fuzzing run."""

import gzip
import json
import os
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from trace_helpers import POINTWISE, back_to_back, document, event, kernel, shapes, trace_of

from perfcore.errors import InputError
from perfcore.traces import unpack
from perfcore.traces.compare import compare
from perfcore.traces.document import as_json
from perfcore.traces.repair import BOUNDARY
from perfcore.traces.report import Run
from perfcore.traces.timeline import Timeline

EXAMPLES = int(os.environ.get("PERFCORE_FUZZ_EXAMPLES", "0"))
SEEDED_EXAMPLES = 300 if os.environ.get("PERFCORE_LONG_TESTS") else 60
seeded = settings(max_examples=EXAMPLES or SEEDED_EXAMPLES, derandomize=not EXAMPLES, deadline=None)

PIECES = [*(bytes([c]) for c in b'"\\{}[],: \n\x00\xffa0-.e'), b"inf", b"null", b"1e99", b'"ph":']
JUNK = st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join)
CHUNKS = st.sampled_from([270, 400, 2**20])
Q, SCORES = [2, 4, 8, 16], [8, 8, 8]
EVENTS = [
    event("user_annotation", "ProfilerStep#1", 0, 500),
    event("cuda_runtime", "cudaStreamSynchronize", 95, 80),
    {"ph": "i", "name": "[memory]", "ts": 4, "args": {"Bytes": 8, "Device Type": 1}},
    kernel(300, 4, "Memcpy HtoD (Pageable -> Device)", category="gpu_memcpy", bytes=9),
    *back_to_back(
        ("aten::bmm", shapes([8, 8, 3], [8, 3, 8], strides=[[24, 3, 1], [24, 1, 3]]), "k", 9),
        ("aten::_softmax", shapes(SCORES, "-1"), "k", 9),
        ("aten::bmm", shapes(SCORES, [8, 8, 3]), "sgemm", 9),
        ("aten::mul", shapes(Q, [16]), POINTWISE, 9),
        ("aten::sum", shapes(Q, "[1]"), POINTWISE, 9),
        ("aten::cudnn_convolution", shapes(Q, [4, 4, 3, 3], *["[1, 1]"] * 3), "k", 9),
        ("aten::convolution_backward", shapes(Q, Q, [4, 4, 3, 3]), "k", 9),
        ("aten::_flash_attention_forward", shapes(Q, Q, Q), "k", 9),
        ("c10d::allreduce_", None, "ncclKernel", 9),
    ),
]
WHOLE = document(EVENTS, distributedInfo={"rank": 0})
VALUES = st.recursive(
    st.none()
    | st.sampled_from([0, 1, -1, 3, 2**47, 2**63, 10**30, 1e308, 3.9e15, -3.9e15, "", "[0]", "7"])
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=5),
    max_leaves=6,
)


def read(content, chunk_bytes):
    with mock.patch.object(unpack, "CHUNK_BYTES", chunk_bytes):
        return trace_of(content)


def check_everything_adds_up(trace):
    # Beside a sound rank, a trace that has lost all its GPU work would be left out.
    run = Run([trace, trace_of(WHOLE, "sound.json")] if len(trace.gpu) else [trace])
    report = run.report(next(label for label, its in run.traces.items() if its is trace))
    json.dumps(as_json(report), allow_nan=False).encode()
    for table in (report.ops, report.kernels, report.roofline.rows + report.roofline.uncovered):
        assert sum(row["self_gpu_s"] for row in table) == approx(report.summary.gpu_time_s)
    assert all(row["change_s"] == 0 for row in compare(report, report).ops)
    window = Timeline(trace).window()
    assert sum(mark["events"] for mark in window.marks) == window.events


def is_only_a_name(junk):
    """One that spells the next event, or a second `ph` for its own, cannot be told from them."""
    return not (BOUNDARY.search(junk + b'"') or b'"ph":' in junk)


@seeded
@given(st.lists(JUNK.filter(is_only_a_name), max_size=8), CHUNKS)
def test_no_name_costs_another_event(names, chunk_bytes):
    frame = b'{"ph": "X", "cat": "python_function", "name": "%b", "pid": 1, "ts": 1, "dur": 1}'
    sound = json.dumps(kernel(5, 1)).encode()
    events = [part for name in names for part in (frame % name, sound)]
    trace = read(b'{"traceEvents": [%b]}' % b",\n".join([sound, *events]), chunk_bytes)
    assert len(trace.gpu) == len(names) + 1
    assert len(trace.python) == len(names) or any("not be repaired" in n for n in trace.notices)


@seeded
@given(st.lists(st.text(min_size=1), min_size=1, max_size=8), st.booleans(), CHUNKS)
def test_repair_leaves_sound_names_as_they_are(names, escaped, chunk_bytes):
    events = [kernel(n, 1, name, bandwidth=float("inf")) for n, name in enumerate(names)]
    trace = read(json.dumps({"traceEvents": events}, ensure_ascii=escaped).encode(), chunk_bytes)
    assert [trace.names[name] for name in trace.gpu.name] == names


@seeded
@given(
    st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 30), JUNK), max_size=4),
    st.booleans(),
    CHUNKS,
)
def test_damage_gives_a_report_or_one_line(edits, packed, chunk_bytes):
    content = gzip.compress(WHOLE, mtime=0) if packed else WHOLE
    for position, length, junk in edits:
        position %= len(content) + 1
        content = content[:position] + junk + content[position + length :]
    try:
        trace = read(content, chunk_bytes)
    except InputError as error:
        assert "is not a torch.profiler trace" in str(error) and "\n" not in str(error)
        return
    check_everything_adds_up(trace)
    lost = len(trace_of(WHOLE).gpu) - len(trace.gpu)
    assert lost <= 2 * len(edits) or trace.notices


@seeded
@given(st.data())
def test_any_value_in_any_field_gives_a_report(data):
    whole = json.loads(WHOLE)
    for _ in range(data.draw(st.integers(1, 4))):
        parent = data.draw(st.sampled_from([*whole["traceEvents"], *whole["deviceProperties"]]))
        while True:
            key = data.draw(
                st.sampled_from([*parent] if type(parent) is dict else range(len(parent)))
            )
            if not (
                type(parent[key]) in (dict, list) and parent[key] and data.draw(st.integers(0, 5))
            ):
                break
            parent = parent[key]
        parent[key] = data.draw(VALUES)
    check_everything_adds_up(trace_of(json.dumps(whole).encode()))
