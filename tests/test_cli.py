import csv
import gzip
import json
import subprocess
import sys

import pytest

from perfcore.cli.main import main

CONTRACT = {
    *("variant", "params", "status", "reason", "flops", "traffic_bytes", "roofline_s"),
    *("predicted_s", "predicted_low_s", "predicted_high_s", "time_s"),
    *("predicted_memory_bytes", "peak_memory_bytes"),
}
H100 = ["--gpu", "h100-sxm"]


@pytest.fixture
def cli(capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 2
        out, err = capsys.readouterr()
        assert out == "" and err.count("\n") == 1
        return err

    return run


def test_list(cli, capsys):
    listing = cli("list")
    names = [experiment["name"] for experiment in listing["experiments"]]
    released = "ceilings matmul fusion attention kv_cache profiler decode linear bmm"
    assert names[:11] == [*released.split(), "train_step", "generate"] and len(names) >= 26
    assert main(["list"]) == 0
    assert "a100-sxm-40gb" in capsys.readouterr().out
    for name in names:
        rows = cli("predict", name, *H100)["rows"]
        assert all(row.keys() >= CONTRACT and row["time_s"] is None for row in rows)
        assert all(r["predicted_low_s"] <= r["predicted_s"] <= r["predicted_high_s"] for r in rows)


def test_lists_form_a_product_with_the_last_name_fastest(cli):
    rows = cli("predict", "matmul", "k=1,2", "--variants", "triton,torch", "m=8:24:16")["rows"]
    assert [(row["params"]["k"], row["params"]["m"], row["variant"]) for row in rows] == [
        (k, m, variant) for k in (1, 2) for m in (8, 24) for variant in ("triton", "torch")
    ]


def test_the_roofline_uses_the_dense_datasheet(cli):
    document = cli("predict", "matmul", "m=1,4096", "--variants", "torch", *H100)
    skinny, square = document["rows"]
    assert (document["format_version"], document["gpu"]) == (1, "h100-sxm")
    assert square["roofline_s"] == pytest.approx(2 * 4096**3 / 989.4e12)
    assert skinny["roofline_s"] == pytest.approx(skinny["traffic_bytes"] / 3350e9)


def test_rows_that_are_not_ok_say_why_and_exit_0(cli):
    rows = cli("predict", "attention", "seq=32768", "direction=backward", "head_dim=100", *H100)[
        "rows"
    ]
    assert [row["status"] for row in rows] == ["out_of_memory", "unsupported", "unsupported", "ok"]
    assert "GB" in rows[0]["reason"] and "multiple of 8" in rows[1]["reason"]
    assert len({row["flops"] for row in rows}) == 1
    rows = cli("predict", "matmul", "dtype=fp16,bf16", "--gpu", "t4", "--variants", "torch")["rows"]
    assert [row["status"] for row in rows] == ["ok", "unsupported"]


def test_run_on_the_cpu(cli, tmp_path):
    out = tmp_path / "run.json.gz"
    sizes = ["m=64,1000000", "n=64,1000000", "k=30000"]
    document = cli("run", "matmul", *sizes, "--device", "cpu", "--out", out)
    assert json.loads(gzip.decompress(out.read_bytes())) == document
    small, triton, *_, huge, _ = document["rows"]
    assert (document["source"], document["ceilings"]["origin"]) == ("live", "measured")
    assert small["time_s"] > 0 and small["predicted_s"] > 0 and small["roofline_s"] is None
    assert small["error"] == abs(small["predicted_s"] - small["time_s"]) / small["time_s"]
    assert (triton["status"], triton["time_s"]) == ("unsupported", None)
    assert huge["status"] in ("out_of_memory", "unsupported") and huge["time_s"] is None


def test_a_readable_table_and_a_csv(capsys, tmp_path):
    out = tmp_path / "rows.csv"
    assert main(["predict", "fusion", "op=sincos", "--out", str(out), *H100]) == 0
    table = capsys.readouterr().out
    assert "predicted for H100 SXM" in table and "no single operator" in table
    rows = list(csv.DictReader(out.open()))
    assert [row["source"] for row in rows] == ["predicted"] * 5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("predict matmul m=0", "m must be a whole number from 1 to 1048576, got '0'"),
        ("run matmul m=-4", "got '-4'"),
        ("predict matmul m=99999999999", "from 1 to 1048576"),
        ("predict matmul m=1.5", "whole number"),
        ("predict matmul m=" + "9" * 5000, "whole number"),
        ("predict matmul m=", "got ''"),
        ("predict matmul m", "expected name=value"),
        ("predict matmul m=1 m=2", "given twice"),
        ("predict matmul m=8:4:1", "stops before it starts"),
        ("predict matmul m=1:8:0", "a step above 0"),
        ("predict matmul m=1:1000:1 n=1:1000:1", "the limit is 20,000"),
        ("predict fusion elements=1:60000000000:1", "the limit is 20,000"),
        ("predict matmul size=4", "no parameter 'size'"),
        ("predict conv", "unknown experiment 'conv'"),
        ("predict matmul dtype=int3", "dtype must be one of"),
        ("predict matmul dtype=fp8 --gpu a100-sxm-40gb", "lacks fp8"),
        ("run matmul dtype=tf32 --device cpu", "the CPU lacks tf32"),
        ("predict matmul --gpu a10x", "unknown GPU 'a10x'"),
        ("predict matmul --variants fast", "no variant 'fast'"),
        ("predict attention heads=6 kv_heads=4", "must divide"),
        ("predict attention causal=maybe", "true or false"),
        ("predict matmul --points absent.csv", "No such file"),
        ("run matmul --out absent/x.json", "no folder absent"),
        ("run matmul --device tpu", "unknown device"),
        ("predict matmul --fast", "unrecognized arguments: --fast"),
        ("fly", "invalid choice"),
        ("--port 70000", "from 1 to 65535"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_gets_one_line(refusal, words, cause):
    assert cause in refusal(*words.split())


@pytest.mark.parametrize(
    "saved",
    [
        b"m,n,dtype\n4096,7,bf16\n8,1793,fp16\n",
        b"\xef\xbb\xbfM;N;DType\r\n4096;7;BF16\r\n;;\r\n8;1793,0;FP16\r\n",
        "m\tn\tdtype\n4096\t7\tbf16\n8\t1\xa0793\tfloat16".encode("utf-16"),
        b'Shapes, m and n, \xe9t\xe9\n\n m , n , dtype ,\n"4,096", 7, bf16,\n# x\n8,1793.0,fp16,',
        b"sep=|\r|m|n|dtype\r0|4096|7|bf16\r1|8|1793|fp16\r",
        b"m     n     dtype\n4.096E+03 7     bf16\n8     1793  fp16\n",
    ],
)
def test_a_points_file_reads_the_same_however_it_was_saved(cli, tmp_path, saved):
    path = tmp_path / "points.csv"
    path.write_bytes(saved)
    rows = cli("predict", "matmul", "k=3", "--points", path, "--variants", "torch", *H100)["rows"]
    assert [tuple(row["params"].values()) for row in rows] == [
        (4096, 7, 3, "bf16", "nt"),
        (8, 1793, 3, "fp16", "nt"),
    ]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "no header line"),
        ("m,n\n", "no points"),
        ("m,n\n1,2\n3,x\n", "line 3: n must be a whole number"),
        ("m,n\n#N/A,2\n3,4\n", "line 2: m must be"),
        ("m,n\n1\n", "line 2: n must be"),
        ("m,n\n4,096,2\n", "line 2: 3 values under 2 columns"),
        ("m;n\n4.000;2\n", "got '4.000'"),
        ("m,M\n1,2\n", "two columns named m"),
        ("m,dtpye\n1,fp16\n", "the column 'dtpye'"),
        ("k\n1\n", "both in the points file and on the command line"),
        ("m\n" + "1\n" * 3_000_000, "limit of 5 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_points_file_names_the_place(refusal, tmp_path, saved, cause):
    path = tmp_path / "points.csv"
    path.write_text(saved)
    assert cause in refusal("predict", "matmul", "k=3", "--points", path)


def test_extra_columns_can_be_skipped(cli, tmp_path):
    path = tmp_path / "points.csv"
    path.write_text("m,note\n5,hello\n")
    rows = cli("predict", "matmul", "--points", path, "--ignore-extra-columns")["rows"]
    assert rows[0]["params"]["m"] == 5


def test_neither_the_command_line_nor_the_pages_import_torch():
    script = "import sys, perfcore.cli.main, perfcore.ui.why; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
