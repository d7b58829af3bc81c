"""Folders, archives and other profilers' files."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import pytest
from trace_helpers import document, event, kernel

from perfcore.cli.main import main
from perfcore.errors import InputError
from perfcore.traces import bundles


def rank(number, *durations_us):
    events = [kernel(100 * (1 + place), dur) for place, dur in enumerate(durations_us)]
    return document(events, distributedInfo={"rank": number, "world_size": 2})


def folder(path, members):
    for name, data in members.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def tarred(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(info, io.BytesIO(data))


FRONT_END = document([event("cpu_op", "aten::empty", 5, 1)], device=None)
RANKS = {"rank1.json.gz": gzip.compress(rank(1, 45, 80)), "rank0.json": rank(0, 40, 60)}
LAYOUTS = {
    "flat": (RANKS, 0),
    "sub-folders": (
        {f"step/{n}/trace.json": rank(n, *t) for n, t in enumerate([(40, 60), (45, 80)])},
        0,
    ),
    "settings above": ({"args.json": b'{"tp": 2}'} | {f"run/{n}": d for n, d in RANKS.items()}, 1),
    "an older run below": (RANKS | {"old/rank0.json": rank(0, 7)}, 0),
    "macOS": (RANKS | {"__MACOSX/._rank0.json": b"\0\5", "._rank0.json": b"\0\5"}, 0),
    "vLLM": ({"a.async_llm.json": FRONT_END, "notes.txt": b"x"} | RANKS, 1),
}


@pytest.mark.parametrize("pack", [folder, zipped, tarred])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ranks_are_found_however_they_are_packed(tmp_path, capsys, pack, layout):
    members, left_out = LAYOUTS[layout]
    pack(path := tmp_path / "profile", members)
    for words, number, busy_us in (([], 0, 100), (["--rank", "1"], 1, 125)):
        assert main(["trace", str(path), "--json", *words]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["rank"], len(report["ranks"])) == (number, 2)
        assert report["gpu_busy_s"] == pytest.approx(busy_us * 1e-6)
        assert sum(notice.startswith("Left out") for notice in report["notices"]) == left_out


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_is_refused_past_the_limit_without_a_trace_or_damaged(
    tmp_path, monkeypatch, pack
):
    pack(path := tmp_path / "profile", {"notes.txt": b"x"})
    with pytest.raises(InputError, match=r"no \.json"):
        bundles.read_all(path)
    pack(path, {"a.json": rank(0, *range(1, 3000))})
    data = path.read_bytes()
    path.write_bytes(data[:2000] + bytes(500) + data[2500:])
    with pytest.raises(InputError, match="cannot read"):
        bundles.read_all(path)
    pack(path, RANKS)
    monkeypatch.setattr(bundles, "MAX_UNPACKED_BYTES", 300)
    with pytest.raises(InputError, match="limit of 300 B"):
        bundles.read_all(path)


def from_xla(process):
    named = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": process}}
    return json.dumps({"traceEvents": [named, event("", "fusion.1", 1, 2)]}).encode()


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (from_xla("/device:GPU:0"), "JAX or TensorFlow"),
        (gzip.compress(from_xla("/job:localhost/replica:0/task:0")), "JAX or TensorFlow"),
        *((pickle.dumps({"segments": []}, protocol), "memory_viz") for protocol in (2, 4, 5)),
        (b"NVIDIA Tegra Profiler Report", "Nsight Systems"),
        (b"SQLite format 3\0", "Nsight Systems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_profilers_file_is_named(tmp_path, data, named):
    (path := tmp_path / "trace.json").write_bytes(data)
    with pytest.raises(InputError, match=named):
        bundles.read_all(path)
