"""Hardware counters: reading ncu's answer, explaining it, and its way to a page or a terminal."""

import gzip
import importlib.util
import json
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import fake_ncu
import psutil
import pytest
import torch
from fake_ncu import HOPPER, answer, kernel
from page_helpers import charts, press, text, visit

from perfcore import sources
from perfcore.analysis import counters
from perfcore.cli import counters as command
from perfcore.cli import jobs
from perfcore.cli.main import main
from perfcore.experiments import registry
from perfcore.hardware import local, ncu
from perfcore.measure.profiler import call_for_counters
from perfcore.results import recorded, run_files
from perfcore.results.counters import totals
from perfcore.results.types import Point, Profile
from perfcore.runner.lock import _paths
from perfcore.runner.queue import Queue
from perfcore.runner.turns import COUNTING

H100 = sources.RecordedSource("h100-sxm")
MIB = 2**20
RELU = kernel(read=256 * MIB, written=240 * MIB, stored=256 * MIB)  # we count 512 MiB
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU"
_RUN = Queue._run


def parsed(*kernels):
    return list(ncu.kernels(answer(*kernels), HOPPER))


def row_of(source, name, variant, **given):
    params = registry.find(name).resolve(given, source.device)
    return source.rows([Point(name, params, (variant,))])[0]


@pytest.fixture
def card(pretend, monkeypatch, tmp_path):
    """A pretend GPU, whose counters take the real queue and child process to a fake ncu."""
    gpu = pretend()

    def run(queue, lane, *turn):
        return _RUN(queue, lane, *turn) if lane == COUNTING else gpu._answer(lane, *turn)

    monkeypatch.setattr(Queue, "_run", run)
    gpu.say = fake_ncu.install(tmp_path, monkeypatch)
    return gpu


def test_a_calls_counters_are_its_kernels_added_or_weighted():
    first = kernel('f<a, "b">(int)', 3000, 9600, 3200, hit=25, sectors=32, occupancy=40, loads=16)
    second = kernel("g", 1000, 1600, 1600, hit=75, sectors=8, requests=3, tensor=60, loads=0)
    kernels = parsed(first, second)
    assert [each["name"] for each in kernels] == ['f<a, "b">(int)', "g"]
    read = totals(kernels)
    assert (read.dram_bytes, read.sectors_per_request) == (16000, 10)
    assert read.kernel_time_s == pytest.approx(4e-6)
    assert read.l2_hit_share == pytest.approx((400 * 0.25 + 100 * 0.75) / 500)
    assert (read.achieved_occupancy_share, read.tensor_core_share) == pytest.approx((0.5, 0.15))
    assert (read.main_stall, read.main_stall_share) == ("long_scoreboard", pytest.approx(0.6))


def test_a_counter_that_was_not_read_is_unknown_and_not_zero():
    unread = {"dram__bytes_read.sum": "n/a", "lts__t_sector_hit_rate.pct": "nan"}
    read = totals(parsed(RELU, RELU | unread, kernel(sectors=0, requests=0)))
    assert (read.dram_bytes, read.l2_hit_share, read.dram_written_bytes) == (None, None, 480 * MIB)
    assert totals(parsed(kernel(sectors=0, requests=0))).sectors_per_request is None


GEMM = {"m": 8192, "n": 8192, "k": 8192}  # we count 384 MiB
CAUSES = [
    ("elementwise", "relu", {}, [RELU], ["bytes agree"]),
    (
        *("elementwise", "relu", {"elements": 2**21}),
        [kernel(read=8 * MIB, stored=8 * MIB)],
        ["bytes differ", "writes in L2"],
    ),
    ("working_set", "read", {}, [kernel(read=MIB, asked=2**31)], ["bytes differ", "L2 hits"]),
    ("working_set", "read", {}, [kernel(read=MIB)], ["bytes differ", "not requested"]),
    (
        *("coalescing", "strided", {}),
        [kernel(read=1024 * MIB, asked=512 * MIB, written=8 * MIB, sectors=32)],
        ["bytes differ", "overfetch", "uncoalesced"],
    ),
    (
        *("matmul", "torch", GEMM),
        [kernel(read=900 * MIB, asked=2**33, written=120 * MIB, tensor=90), kernel(read=MIB)],
        ["bytes differ", "tiles read again"],
    ),
    ("matmul", "torch", GEMM, [kernel(read=384 * MIB)], ["bytes agree", "no tensor cores"]),
    (
        "matmul",
        "torch",
        GEMM,
        [kernel(read=384 * MIB, tensor=5)],
        ["bytes agree", "no tensor cores"],
    ),
    ("fusion", "triton", {}, [kernel(read=256 * MIB, tensor=5)], ["bytes agree", "moves"]),
    ("elementwise", "relu", {}, [RELU, RELU], ["bytes differ", "more kernels"]),
    ("elementwise", "relu", {}, [kernel(read=2**30)], ["bytes differ", "read again"]),
    (
        *("elementwise", "relu", {"elements": 64}),
        [kernel(read=4096, occupancy=3)],
        ["bytes differ", "small", "occupancy"],
    ),
    ("latency", "cached", {}, [kernel(read=MIB)], ["bytes"]),  # whose count is not of DRAM
    ("elementwise", "relu", {}, [RELU | {"dram__bytes_read.sum": "n/a"}], ["no DRAM counters"]),
]


@pytest.mark.parametrize(("name", "variant", "given", "kernels", "causes"), CAUSES)
def test_a_difference_gets_the_cause_that_the_counters_show(name, variant, given, kernels, causes):
    row = row_of(H100, name, variant, **given)
    row.counted = Profile(name, variant, row.case.params, counters=parsed(*kernels))
    found = counters.findings(row)
    assert [each.cause for each in found] == [*causes, "stall"]
    assert all("{" not in each.text for each in found)
    if causes[-1] == "writes in L2":
        assert found[1].figures["part_bytes"] == 8 * MIB and found[0].figures["gap_share"] == 0.5


def test_the_command_gives_counters_in_each_format_and_keeps_them(card, capsys, tmp_path):
    card.say(answer(RELU))
    words = ["run", "elementwise", "--variants", "relu", "--counters"]
    assert main([*words, "--json", "--out", str(tmp_path / "run.csv")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["counters"]["dram_bytes"], row["counters_failure"]) == (496 * MIB, None)
    assert row["counters"]["findings"][0]["cause"] == "bytes agree" and row["kernels"] is None
    (kept,) = run_files.read(tmp_path / "run.csv").measurements
    assert kept.params == row["params"]  # no counter's column is taken for a parameter
    stored = row_of(card.source, "elementwise", "relu")
    assert stored.counters.dram_bytes == 496 * MIB and stored.profile is None
    arguments = (tmp_path / "arguments").read_text().split()
    assert arguments[arguments.index("--clock-control") + 1] == "none"


def test_without_permission_the_timings_stand_and_one_line_says_what_to_do(card, capsys):
    card.say(DENIED, "exit 1")
    assert main(["run", "elementwise", "--counters", "--json"]) == 1
    out, err = capsys.readouterr()
    assert [(bool(r["time_s"]), r["counters"]) for r in json.loads(out)["rows"]] == [
        (True, None)
    ] * 2
    assert "NVreg_RestrictProfilingToAdminUsers=0" in err and err.count("\n") == 1


def test_without_ncu_nothing_is_timed(pretend, monkeypatch, tmp_path, capsys):
    timed = []
    pretend().before = timed.append
    (tmp_path / "ncu").write_text("#!/bin/sh\necho 19.1.0")  # npm-check-updates
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(ncu, "_USUAL_PLACES", ())
    assert main(["run", "elementwise", "--counters"]) == 2
    assert ncu.MISSING in capsys.readouterr().err and not timed


def test_a_failure_costs_its_own_variant_and_names_its_cause(card):
    failures = {
        "no kernel": ("==WARNING== No kernels were profiled.", ""),
        "Failed to find metric": ("==ERROR== Failed to find metric x\n", "exit 9"),
        "out of memory": (
            answer(RELU),
            "for last; do :; done; echo out of memory >$last/failure.txt",
        ),
        "status 139: Segm": (answer(RELU), "echo Segmentation fault; exit 139"),
        "over 1,000": (answer(*[RELU] * 1001), ""),
    }
    for cause, reply in failures.items():
        card.say(*reply)
        row = row_of(card.source, "elementwise", "relu")
        assert command.count(card.source, [row], quiet=True).error is None
        assert row.counters is None and cause in row.counted.reason


def test_ncu_holds_the_device_and_ends_with_the_queue(card, tmp_path):
    locked = f'flock -n {_paths(card.device.uuid)[0]} true || touch "$here/locked"'
    card.say("", f'{locked}; echo $$ > "$here/new"; mv "$here/new" "$here/pid"; exec sleep 600')
    card.source.count("viewer", [row_of(card.source, "elementwise", "relu")])
    for _ in range(3000):
        if (tmp_path / "pid").exists():
            break
        time.sleep(0.01)
    process = psutil.Process(int((tmp_path / "pid").read_text()))
    sources.shut_down()
    assert (tmp_path / "locked").exists() and not psutil.wait_procs([process], timeout=20)[1]


def test_the_button_puts_the_point_on_the_roofline_at_its_measured_intensity(card):
    card.say(answer(RELU))
    jobs.measure_ceilings(card.source, quiet=True)
    app = visit("memory", experiment="elementwise", variants="relu")
    assert app.session_state["job"].finished.wait(30)
    assert press(app.run(), "Read the counters").session_state["job"].finished.wait(30)
    (marks,) = (m for title, m in charts(app.run()).items() if title.startswith("Measured int"))
    flops = row_of(card.source, "elementwise", "relu").cost.flops
    assert list(marks.x[marks["shape"] == "diamond"]) == [pytest.approx(flops / (496 * MIB))]


def test_a_recording_shows_our_counts_and_any_counters_added_to_it(card, monkeypatch, tmp_path):
    def table():
        recorded.load.cache_clear()
        app = visit("memory", experiment="elementwise", source="recorded-h100-sxm")
        (found,) = (each.value for each in app.dataframe if "our (MB)" in each.value)
        return found, "no counters" in text(app)

    script = importlib.util.spec_from_file_location(
        "record", Path(__file__).parents[1] / "scripts/record.py"
    )
    script.loader.exec_module(record := importlib.util.module_from_spec(script))
    monkeypatch.setattr(recorded, "FOLDER", shutil.copytree(recorded.FOLDER, tmp_path / "all"))
    path = recorded.FOLDER / "h100-sxm/elementwise.json.gz"
    document = json.loads(gzip.decompress(path.read_bytes()))
    document["rows"] = [row | {"counters": None} for row in document["rows"]]
    try:
        path.write_bytes(gzip.compress(json.dumps(document).encode()))
        before, says_so = table()
        assert says_so and "dram (MB)" not in before and len(before) == 2
        card.say(answer(RELU))
        monkeypatch.setattr("sys.argv", ["", "--counters", str(recorded.FOLDER), "elementwise"])
        record.main()
        after, says_so = table()
        assert not says_so and list(after["dram (MB)"]) == [520.09, 520.09]
    finally:
        recorded.load.cache_clear()


def test_only_the_last_call_lies_between_the_profilers_start_and_stop(monkeypatch):
    events, marks = [], SimpleNamespace()
    marks.cudaProfilerStart = lambda: events.append("start") or 0
    marks.cudaProfilerStop = lambda: events.append("stop") or 0
    monkeypatch.setattr(torch.cuda.profiler, "cudart", lambda: marks)
    monkeypatch.setattr(torch.cuda.profiler, "check_error", lambda status: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(torch, "mm", lambda a, b: events.append("call"))
    params = registry.find("matmul").resolve({}, local.cpu())
    call_for_counters(Point("matmul", params, ("torch",)), local.cpu())
    assert events[0] == "call" and events[-5:] == ["wait", "start", "call", "wait", "stop"]


@pytest.mark.long
def test_the_program_under_ncu_hands_back_why_it_could_not_run(card):
    card.say("", 'exec "$@"')  # the pretend card is not there
    row = row_of(card.source, "elementwise", "relu")
    command.count(card.source, [row], quiet=True)
    assert "GPU-pretend" in row.counted.reason


CHIPS = {"tu104": (7, 5), "ga100": (8, 0), "ga102": (8, 6), "ga10b": (8, 7), "ad102": (8, 9)}
CHIPS |= {"gv100": (7, 0), "gh100": HOPPER, "gb100": (10, 0), "gb110": (10, 3), "gb10b": (11, 0)}
CHIPS |= {"gb202": (12, 0), "gb20b": (12, 1)}


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
def test_the_installed_ncu_has_every_metric_for_each_chip(chip):
    def ask(*words):
        return subprocess.run([ncu.find(), *words], capture_output=True, text=True).stdout

    if not ncu.find() or chip not in ask("--list-chips"):
        pytest.skip("needs a version of Nsight Compute that knows this chip")
    wanted = {name for name in ncu.metrics(CHIPS[chip]) if "." in name}  # the other is computed
    bases = ",".join(name.partition(".")[0] for name in wanted)
    known = ask("--chips", chip, "--query-metrics-mode", "suffix", "--metrics", bases)
    assert wanted <= set(known.split())


@pytest.fixture
def real():
    """The real card, where Nsight Compute can read it."""
    source = sources.live(local.find())
    if reason := ncu.why_unavailable(source.device):
        pytest.skip(reason)
    return source


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.long
def test_a_card_moves_the_bytes_that_we_count(real):
    large = {"elements": 2**28}
    rows = [row_of(real, "fusion", name, **large) for name in ("eager", "compiled", "triton")]
    rows += [row_of(real, "elementwise", "axpy", **large), row_of(real, "decode", "triton")]
    strided, gemm = row_of(real, "coalescing", "strided"), row_of(real, "matmul", "torch")
    assert command.count(real, [*rows, strided, gemm], quiet=True).error is None
    for row in rows:
        assert row.counted.reason is None and len(row.counted_kernels) >= row.cost.launches
        assert row.counters.dram_bytes == pytest.approx(row.cost.traffic_bytes, rel=0.1)
        assert None not in row.counters._replace(sectors_per_request=0)
    assert strided.counters.sectors_per_request == pytest.approx(32, rel=0.05)
    assert gemm.counters.tensor_core_share > 0.4 and rows[2].counters.tensor_core_share < 0.08


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.long
def test_the_button_reads_a_cards_counters(real):
    jobs.measure_ceilings(real, quiet=True)
    app = visit("memory", experiment="elementwise", variants="relu")
    assert app.session_state["job"].finished.wait(60)
    assert press(app.run(), "Read the counters").session_state["job"].finished.wait(120)
    (marks,) = (m for title, m in charts(app.run()).items() if title.startswith("Measured int"))
    cost = row_of(real, "elementwise", "relu").cost
    counted = pytest.approx(cost.flops / cost.traffic_bytes, rel=0.1)
    assert list(marks.x[marks["shape"] == "diamond"]) == [counted]
