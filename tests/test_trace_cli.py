import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from trace_helpers import back_to_back, document, shapes

from perfcore.cli.main import main

HOSTILE = "=cmd|\x1b[2J![x](http://example.invalid/x)"
MM = "aten::mm", shapes([8192, 768], [768, 50257]), "gemm"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").mkdir()
    for rank, dur in enumerate((6700, 900)):
        events = back_to_back((*MM, dur), (HOSTILE, None, HOSTILE, 100))
        packed = gzip.compress(document(events, distributedInfo={"rank": rank}))
        (tmp_path / "job" / f"{rank}.JSON.GZ").write_bytes(packed)
    return tmp_path


@pytest.fixture
def trace(folder, capsys):
    def run(*words):
        assert main(["trace", *words]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def test_json_holds_the_contract(trace):
    result = trace("job/0.JSON.GZ", "--json")
    totals = [result[key] for key in ("kernel_time_s", "gpu_busy_s", "gpu_span_s")]
    assert (result["format_version"], result["kernel_count"], totals) == (1, 2, [0.0068] * 3)
    for table, name in (("ops", "aten::mm"), ("kernels", "gemm")):
        assert [result[table][0][key] for key in ("name", "calls", "self_gpu_s")] == [
            name,
            1,
            0.0067,
        ]
    assert (result["notices"], result["gpu"]) == ([], "h100-sxm")
    assert result["findings"][0]["kind"] == "misaligned_matmul"


def test_the_text_gives_a_command_to_check_a_finding_and_no_escape_sequence(trace):
    text = trace("job/0.JSON.GZ")
    assert "perfcore run matmul m=8192 n=50257 k=768" in text and "The GPU is the limit" in text
    assert "\x1b" not in text and "\ufffd[2J" in text


def test_a_folder_is_a_job_and_a_rank_can_be_chosen(trace):
    result = trace("job", "--rank", "1", "--gpu", "A100-SXM-80GB", "--json")
    assert (result["rank"], result["gpu"], len(result["ranks"])) == (1, "a100-sxm-80gb", 2)


def test_before_and_after(trace):
    words = "job/1.JSON.GZ", "--against", "job/0.JSON.GZ"
    change = trace(*words, "--json")["comparison"]
    assert change["kernels"][0]["change_s"] == pytest.approx(-5800e-6)
    assert "went from 6.8 ms to 1 ms" in trace(*words)


def test_a_searched_table_exports_as_text_for_a_spreadsheet(trace, folder):
    trace("job/0.JSON.GZ", "--table", "kernels", "--search", "CMD", "--out", "k.csv")
    (row,) = csv.DictReader((folder / "k.csv").open())
    assert (row["name"], row["source"]) == ("'" + HOSTILE.replace("\x1b", "\ufffd"), "trace")
    assert "0.JSON.GZ" in row["settings"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.json"], "No such file"),
        (["empty"], "no .json or .json.gz file"),
        ([__file__], "is not a torch.profiler trace"),
        (["job", "--gpu", "h9000"], "unknown GPU"),
        (["job", "--rank", "7"], "no file is of rank 7"),
        (["job", "--top", "0"], "--top"),
        (["job", "--out", "job/0.JSON.GZ"], "it is one of the traces"),
    ],
)
def test_bad_input_gets_one_line(folder, capsys, words, cause):
    Path("empty").mkdir()
    assert main(["trace", *words]) == 2
    out, error = capsys.readouterr()
    assert out == "" and cause in error and error.count("\n") == 1


def test_it_needs_no_torch(folder):
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from perfcore.cli.main import main; sys.exit(main(['trace', 'job', '--json']))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(result.stdout)["kernel_count"] == 2
