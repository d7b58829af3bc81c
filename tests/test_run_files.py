import csv
import gzip
import io
import json
import random
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import pytest
from helpers import finish, point
from run_helpers import STORED, run_file, run_of, timed

from perfcore import files
from perfcore.cli import output
from perfcore.cli.main import main
from perfcore.errors import InputError
from perfcore.findings import words
from perfcore.results import compare_findings, export, run_files, runs
from perfcore.results.compare import Comparison
from perfcore.results.runs import case_of

CSV, JSON = ((STORED / f"released-run.{ending}").read_text() for ending in ("csv", "json"))
TABLE = list(csv.reader(io.StringIO(CSV)))


def times(data):
    contents = run_files.parse(data if isinstance(data, bytes) else data.encode(), "run")
    return {case_of(each): (each.status, each.time_s) for each in contents.measurements}


def saved(rows, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows)
    return out.getvalue()


def in_german(cell):
    return f"{int(cell):,}".replace(",", ".") if cell.isdigit() else cell.replace(".", ",")


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode("utf-8-sig"),
        saved(TABLE, "\t").encode("utf-16"),
        saved([map(in_german, row) for row in TABLE], ";").encode("cp1252"),
        CSV.upper(),
        "sep=,\nFusion on Monday\n\n" + CSV.replace("\n", "\r,,,\r") + "6 rows",
        saved([row[::-1] for row in TABLE]),
        saved([[n or "", *row, "ok?" if n else "Notes"] for n, row in enumerate(TABLE)]),
        CSV + CSV,
        gzip.compress(CSV.encode()),
    ],
    ids=range(9),
)
def test_a_table_reads_the_same_however_it_was_saved(data):
    assert times(data) == times(CSV)


@pytest.mark.parametrize(
    "data", [JSON.encode("utf-16"), f"fusion: 0/2\n```json\n{JSON}```"], ids=range(2)
)
def test_json_reads_the_same_from_powershell_or_a_log(data):
    assert times(data) == times(JSON)


REFUSALS = {
    "it is empty": b" \n",
    "save it as CSV": b"PK\x03\x04",
    "cut short": gzip.compress(JSON.encode())[:300],
    "too large for a run": gzip.compress(b'{"rows":[[' + b"[[]]," * 10**6),
    "not all objects": b'{"rows":[' + b"[[]]," * 10**6,
    "over 1,000,000 characters": gzip.compress(b"," * 10**6) * 49,
    "limit of 1,100,000 lines": gzip.compress(b"variant,status,time_s" + b"\n" * 2 * 10**6),
    "Run file": b"m,variant,source,status,measured (us)\n1,torch,live,ok,5",
    "broken at line": JSON[:900].encode(),
    "nested too deeply": b'{"rows":' + b"[" * 100_000,
    "no `rows`": b'{"traceEvents": []}',
    "upgrade perfcore": run_file(timed(), format_version=2),
    "predictions, not measurements": run_file(timed(), source="predicted"),
    "perfcore bench": run_file(experiment="bench"),
    "no measured rows": run_file(timed(time_s=None)),
    "row 2: time_s is -1": run_file(timed(), timed(time_s=-1)),
    "row 1: time_s cannot be 'fast'": run_file(timed(time_s="fast")),
    "line 3: time_s is 0.*rounded": b"\nexperiment,variant,status,time_s\na,b,ok,0.00",
    "line 7 has .* columns": CSV[:-200].encode(),
    "no column time_s": CSV.replace("time_s", "time").encode(),
    "device column mixes runs": CSV.replace("Intel", "AMD", 1).encode(),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(cause):
    with pytest.raises(InputError, match=f"^cannot read x as a run: .*({cause})"):
        run_files.parse(REFUSALS[cause], "x")


def test_times_that_a_spreadsheet_rounded_are_pointed_out():
    contents = run_files.parse(run_file(*(timed(m, m * 1e-6) for m in (1, 2, 4))), "x")
    assert "rounded" in contents.notes[0]


def test_every_format_of_run_and_accuracy_holds_the_same_cases(pretend, tmp_path):
    pretend()
    for command in (
        ["run", "attention", "causal=true,false"],
        ["accuracy", "--gpu", "h100-sxm", "decode", "pointwise"],
    ):
        found = []
        for ending in ("json", "csv", "md"):
            out = tmp_path / f"run.{ending}"
            assert main([*command, "--out", str(out)]) == 0
            found.append(times(out.read_bytes()).keys())
        assert found[0] == found[1] == found[2]


def test_any_value_in_any_place_is_read_or_refused():
    chance, good, read = random.Random(0), run_files.parse(JSON.encode(), "good"), 0
    values = [None, "", "\ud800\0", -1, 0, 1e300, 10**400, float("nan"), True, [], [[1]], {"a": {}}]
    for _ in range(400):
        document = json.loads(JSON)
        row = chance.choice(document["rows"])
        place = chance.choice([document, document["device"], row, row, row, row["params"]])
        place[chance.choice(list(place))] = chance.choice(values)
        with suppress(InputError):
            contents = run_files.parse(json.dumps(document).encode(), "changed")
            comparison = Comparison(good, contents)
            assert words(*compare_findings.notes(comparison)).isprintable()
            export.to_json(comparison.records(), comparison.provenance())
            export.to_json(contents.rows(), contents.provenance())
            export.to_csv(contents.records(), contents.provenance()).encode()
            read += 1
    assert read > 200


@pytest.mark.parametrize("ending", ["json", "csv", "md"])
def test_the_largest_export_reads_back_in_pieces_and_no_larger_is_written(ending, monkeypatch):
    for module in (runs, run_files):
        monkeypatch.setattr(module, "MAX_ROWS", 40)
    monkeypatch.setattr(run_files, "_SURVEY_AFTER_ROWS", 5)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 700)
    config = {"model": "ü" * 300}
    contents = run_of(
        *(timed(params=config | {"m": m}, reason='é, ok, "status": "ok"') for m in range(40))
    )
    assert run_files.parse(contents.exported(ending).encode(), "x").measurements == (
        contents.measurements
    )
    larger = replace(contents, measurements=[*contents.measurements, timed()])
    with pytest.raises(InputError):
        larger.exported(ending)
    with pytest.raises(InputError):
        run_files.parse(run_file(*larger.measurements), "x")


@pytest.mark.parametrize("ending", ["json", "csv", "md"])
def test_a_file_past_the_row_limit_is_refused_without_reading_its_rows(ending, monkeypatch):
    data, read = run_of(*map(timed, range(41))).exported(ending).encode(), []
    monkeypatch.setattr(run_files, "MAX_ROWS", 40)
    monkeypatch.setattr(run_files, "_SURVEY_AFTER_ROWS", 5)
    monkeypatch.setattr(run_files, "_measurement", lambda row: read.append(row) or timed())
    with pytest.raises(InputError, match="limit of 40 rows"):
        run_files.parse(data, "x")
    assert len(read) == 5


@pytest.mark.parametrize("name", ["x;=3+3", "'=1", "a\n@b", "-1x", 'x;"+1', "k\x1b[2J"])
def test_a_name_stays_text_and_comes_back(name):
    contents = run_of(timed(variant=name), name=name)
    for ending in ("csv", "md"):
        text = contents.exported(ending)
        assert "\x1b" not in text
        assert run_files.parse(text.encode(), "x").measurements == contents.measurements
    text = export.to_csv([{"n": 1, "name": name}], contents.provenance())
    for separator in ",;":
        cells = chain(*csv.reader(io.StringIO(text), delimiter=separator))
        assert not any(cell.strip().startswith((*"=+-@",)) for cell in cells)


def test_a_run_is_dated_by_its_first_measurement():
    dates = ("2026-03-02T09:00:00+00:00", "2026-03-02T10:30:00+02:00", None)
    results = [timed(m, measured_at=date) for m, date in enumerate(dates)]
    exported = "2026-07-01T00:00:00+00:00"
    assert run_of(*results, created_at=exported).run.when == "2026-03-02 08:30"
    assert run_of(timed(), created_at=exported).run.started_at == exported


def test_each_row_of_a_run_says_whether_it_was_only_predicted(pretend, tmp_path):
    source = pretend().source
    points = [point("matmul", source.device, ["torch"], m=m) for m in (64, 128)]
    finish(source.measure("viewer", source.rows(points[:1])))  # as if it were interrupted here
    for ending in ("json", "csv"):
        out = tmp_path / f"run.{ending}"
        arguments = Namespace(
            values=[], points=None, explain=False, code=False, json=False, out=out
        )
        output.emit(source.rows(points), source, arguments, "live")
    document = json.loads((tmp_path / "run.json").read_text())
    for rows in (document["rows"], csv.DictReader((tmp_path / "run.csv").read_text().splitlines())):
        found = [(row["status"], row["source"]) for row in rows]
        assert found == [("ok", "live"), ("ok", "predicted")]
    assert len(run_files.read(tmp_path / "run.csv").measurements) == 1
