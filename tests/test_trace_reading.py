"""Files as profilers write them and as people save them."""

import gzip
import io
import json
import zipfile

import pytest
from trace_helpers import by_name, document, event, kernel, launch, report_of, trace_of

from perfcore.errors import InputError
from perfcore.traces import reader, stream, unpack

EVENTS = [e for n in range(40) for e in launch("aten::mm", 10 * n, 10 * n + 5, 2, f"gemm{n % 3}")]
CLEAN = document(EVENTS)
PRETTY = json.dumps(json.loads(CLEAN), indent=2)


def around(middle):
    """Raw text between two sound kernels."""
    first, last = (json.dumps(kernel(ts, 5)).encode() for ts in (10, 30))
    return b'{"traceEvents": [%b, %b, %b]}' % (first, middle, last)


def named(name, category=b"python_function"):
    return b'{"ph": "X", "cat": "%b", "name": "%b", "pid": 0, "tid": 7, "ts": 20, "dur": 1}' % (
        category,
        name,
    )


@pytest.mark.parametrize("chunk_bytes", [300, 2**20])
@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(CLEAN),
        gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]) + bytes(9),
        b"\xef\xbb\xbf" + CLEAN,
        PRETTY.replace("\n", "\r\n").encode(),
        *map(PRETTY.encode, ("utf-16", "utf-16-le", "utf-16-be", "utf-32-le")),
        json.dumps(json.loads(CLEAN), sort_keys=True, separators=(",", ":")).encode(),
        json.dumps(dict(reversed(json.loads(CLEAN).items()))).encode(),
        CLEAN.replace(b'"kernel"', b'"Kernel"'),
        CLEAN.removesuffix(b"]}") + b",]}",
        document([e | {"args": e["args"] | {"x": [{"name": 1}, {"ph": 2}]}} for e in EVENTS]),
        document([e | {"ts": str(e["ts"]), "tid": str(e["tid"])} for e in EVENTS]),
        document(EVENTS[::-1]),
    ],
    ids=range(15),
)
def test_a_file_reads_the_same_however_it_was_saved(saved, chunk_bytes, monkeypatch):
    clean = report_of(CLEAN)
    monkeypatch.setattr(unpack, "CHUNK_BYTES", chunk_bytes)
    report = report_of(saved)
    assert (report.summary, report.ops, report.gpu) == (clean.summary, clean.ops, "h100-sxm")
    assert report.summary.kernel_count == 40 and report.notices == []


@pytest.mark.parametrize(
    "name",
    [rb"lib\site\net.py", b'f("x")', b"a\tb\nc\x01", rb"C:\dir" + b"\\", b'g("a", "b")', b'd["k"]'],
)
def test_an_unescaped_name_costs_no_event(name):
    trace = trace_of(around(named(name)))
    assert len(trace.gpu) == 2 and trace.names[trace.python.name[0]] == name.decode()
    assert "bare backslashes" in trace.notices[0]


def test_a_kernel_whose_name_is_not_utf8_counts():
    report = report_of(around(named(b"k\xff\xfe", b"kernel")))
    assert report.summary.kernel_count == 3 and "k��" in by_name(report.kernels)
    assert "not UTF-8" in report.notices[0]


@pytest.mark.parametrize("word", [b"inf", b"-inf", b"nan", b"-nan(ind)", b"N/A", b"NaN"])
def test_a_bare_word_is_unknown_and_the_same_letters_in_a_string_stay(word):
    copy = named(b"copy: inf, nan, N/A}", b"gpu_memcpy")[:-1]
    report = report_of(around(copy + b', "args": {"bytes": 0, "GB/s": %b}}' % word))
    assert by_name(report.kernels)["copy: inf, nan, N/A}"]["self_gpu_s"] == 1e-6
    assert "unknown" in report.notices[0]


@pytest.mark.parametrize("quote", ["", '"'])
def test_fractions_survive_epoch_timestamps(quote):
    text = document([kernel("@0.1@", 0.1), kernel("@0.3@", 0.1)]).decode()
    text = text.replace('"@', f"{quote}170000000000000").replace('@"', quote)
    summary = report_of(text.encode()).summary
    assert (summary.gpu_busy_s, summary.gpu_span_s) == (2e-7, 3e-7)


def test_the_legacy_export_reads_as_cpu_operators():
    legacy = [
        {"name": name, "ph": "X", "ts": ts, "dur": dur, "tid": "1", "pid": "CPU functions"}
        for name, ts, dur in (("linear", 1.5, 10), ("addmm", 2, 6))
    ]
    ops = by_name(report_of(json.dumps(legacy).encode()).ops)
    assert (ops["linear"]["self_cpu_s"], ops["addmm"]["self_cpu_s"]) == (4e-6, 6e-6)


def test_a_file_cut_anywhere_keeps_its_complete_events():
    whole = around(named(b"k", b"kernel"))
    ends = [whole.index(b"}}") + 2, whole.index(b'"dur": 1}') + 9, len(whole) - 2]
    for size in range(whole.index(b"[") + 1, len(whole) - 1):
        trace = trace_of(whole[:size])
        assert len(trace.gpu) == sum(end <= size for end in ends), whole[:size]
        assert "cut short" in trace.notices[0]


def test_a_gzip_stream_that_is_cut_or_damaged_says_so():
    packed = gzip.compress(CLEAN)
    cut = trace_of(packed[: len(packed) // 2])
    assert 0 < len(cut.gpu) < 40 and "cut short" in cut.notices[0]
    damaged = trace_of(packed[:-8] + bytes(4) + packed[-4:])
    assert len(damaged.gpu) == 40 and "damaged" in damaged.notices[0]


def test_an_event_beyond_repair_is_counted_and_costs_only_itself():
    trace = trace_of(around(b'{"ph": "X", "args": {"a": [1, }, ?? }'))
    assert len(trace.gpu) == 2 and "1 event could not be repaired" in trace.notices[0]


def test_a_second_trace_in_the_file_is_not_passed_over_in_silence():
    assert "were not read" in trace_of(CLEAN + CLEAN).notices[0]


def test_placeholder_times_stretch_no_span():
    report = report_of([kernel(0, 0), kernel(1700000000000000, 10)])
    assert (report.summary.gpu_span_s, report.summary.kernel_count) == (1e-5, 2)
    assert "placeholder" in report.notices[0]
    from_zero = report_of([kernel(0, 0), kernel(0, 4), kernel(5, 10)])
    assert from_zero.summary.gpu_span_s == 15e-6
    assert not any("placeholder" in notice for notice in from_zero.notices)


def test_a_duration_far_past_the_next_kernel_is_flagged_and_kept():
    report = report_of([kernel(100, 1000000), kernel(110, 10)])
    assert report.summary.gpu_busy_s == 1 and "Suspect duration" in report.notices[0]


def test_missing_times_and_unknown_categories_are_noticed():
    events = [kernel(1, 2), kernel(None, 2), kernel(5, -1), event("mtia_ccp_events", "m", 1, 1)]
    report = report_of(events)
    assert (report.summary.kernel_count, report.summary.kernel_time_s) == (2, 2e-6)
    for words in ("lack of a start", "lack of a duration", "mtia_ccp_events"):
        assert any(words in notice for notice in report.notices)


@pytest.mark.parametrize("events", [[], [{"ph": "M", "name": "process_name", "pid": 1}]])
def test_metadata_alone_gets_a_plain_message(events):
    report = report_of(events)
    assert report.notices == ["Nothing was timed: the trace has no operators, kernels or copies."]
    assert report.summary.gpu_span_s is None


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("t.json", CLEAN)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"m,n\n1,2\n", "traceEvents"),
        (b'{"model_type": "llama"}', "traceEvents"),
        (b"[1, 2]", "traceEvents"),
        (b'[{"a": 1}, {"a": 2}]', "no trace events"),
        (b'{"traceEvents": [1, 2]}', "no trace events"),
        (bytes(range(256)) * 9, "traceEvents"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
        (zipped(), "zip archive"),
    ],
    ids=range(9),
)
def test_another_kind_of_file_gets_one_line(content, cause):
    with pytest.raises(InputError, match=f"^'t.json' is not a torch.profiler trace: .*{cause}"):
        trace_of(content)


def test_the_limit_holds_for_the_unpacked_size_of_all_members(monkeypatch):
    assert unpack.MAX_UNPACKED_BYTES >= 2**31
    monkeypatch.setattr(unpack, "MAX_UNPACKED_BYTES", 10**6)
    padding = b" " * 600_000
    assert len(trace_of(gzip.compress(CLEAN + padding)).gpu) == 40
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MB"):
        trace_of(gzip.compress(CLEAN + padding) + gzip.compress(padding))
    with pytest.raises(InputError, match="more than the limit of 1 MB"):
        trace_of(CLEAN + 2 * padding)


@pytest.mark.parametrize("survey_after_bytes", [1000, 10**9])
def test_the_limit_on_events(survey_after_bytes, monkeypatch):
    monkeypatch.setattr(unpack, "CHUNK_BYTES", 300)
    monkeypatch.setattr(unpack, "_SURVEY_AFTER_BYTES", survey_after_bytes)
    monkeypatch.setattr(unpack, "MAX_EVENTS", len(EVENTS))
    assert len(trace_of(gzip.compress(CLEAN)).gpu) == 40
    with pytest.raises(InputError, match="events"):
        trace_of(gzip.compress(document([*EVENTS, kernel(0, 1)])))


@pytest.mark.parametrize("junk", [b"{},", b'{"a":1},', b'{"a":x?},', b"x", b" ", b"[[]],"])
def test_reading_gives_up_early_on_junk_and_keeps_the_events_before_it(junk, monkeypatch):
    monkeypatch.setattr(unpack, "CHUNK_BYTES", 2**12)
    monkeypatch.setattr(stream, "_MOST_JUNK", 1000)
    for name, size_bytes in (("BATCH", 2**14), ("HELD", 2**16), ("JUNK", 2**17)):
        monkeypatch.setattr(stream, f"_MOST_{name}_BYTES", size_bytes)
    file = io.BytesIO(b'{"traceEvents": [' + junk * 10**6)
    with pytest.raises(InputError):
        reader.read(file, "junk")
    assert file.tell() < 2**19
    file = io.BytesIO(CLEAN.removesuffix(b"]}") + b"," + junk * 10**6)
    assert len(reader.read(file, "junk").gpu) == 40 and file.tell() < 2**19


@pytest.mark.parametrize("empty", [b'{"ph":"X"},', b'{"ph":"M","name":"a"},'])
def test_reading_gives_up_early_on_events_without_a_time(empty, monkeypatch):
    monkeypatch.setattr(unpack, "CHUNK_BYTES", 2**12)
    file = io.BytesIO(b'{"traceEvents": [' + empty * 10**5)
    assert len(reader.read(file, "empty").host) == 0 and file.tell() < 2**16


def test_tiny_gzip_members_make_no_tiny_chunks():
    members = b"".join(gzip.compress(CLEAN[at : at + 9]) for at in range(0, len(CLEAN), 9))
    assert list(unpack.Unpacker(io.BytesIO(members)).chunks()) == [CLEAN]


def test_metadata_that_ends_in_text_just_before_the_events_is_read():
    listed = {"rank": 3, "nccl_version": "2.21.5"}
    assert trace_of(document([kernel(0, 1)], distributedInfo=listed)).rank == 3


def test_a_cut_in_the_metadata_after_the_events_is_noticed():
    whole = json.dumps({"traceEvents": EVENTS, "distributedInfo": {"rank": 1}}).encode()
    assert trace_of(whole).notices == []
    for lost in (1, 2, 9):
        assert "cut short" in trace_of(whole[:-lost]).notices[0]
