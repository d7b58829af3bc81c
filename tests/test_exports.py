import csv
import io
import json

import pandas as pd
import pytest

from perfcore import sources
from perfcore.results import export
from perfcore.ui.frame.downloads import render_chart

HOSTILE = '=1+1 | ![x](http://localhost/x) </script><script>alert("x")</script>\nnext'
RECORDS = [{"name": HOSTILE, "time_s": -1.5e-6, "note": None}]
PROVENANCE = sources.predicted("l4").provenance("matmul", {"m": 1793}) | {
    "versions": {"torch": "2.13.0"}
}
SPEC = {
    "mark": "text",
    "encoding": {"text": {"field": "name"}},
    "title": {"text": "Rate", "subtitle": ["Predicted for L4", "key"]},
}


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    (row,) = csv.DictReader(io.StringIO(export.to_csv(RECORDS, PROVENANCE)))
    assert (row["name"], float(row["time_s"]), row["note"]) == (f"'{HOSTILE}", -1.5e-6, "")
    assert (row["source"], row["device"], row["settings"]) == ("predicted", "L4", "m=1793")
    assert "torch=2.13.0" in row["versions"]


def test_json_is_lossless():
    document = json.loads(export.to_json(RECORDS, PROVENANCE))
    assert (document["rows"], document["settings"]) == (RECORDS, {"m": 1793})


def test_markdown_keeps_one_row_and_no_markup():
    header, _, row, _, *notes = export.to_markdown(RECORDS, PROVENANCE).splitlines()
    assert "time_s" in header and row.count("|") - row.count("\\|") == 4
    assert "!\\[x\\]" in row and "\\</script\\>" in row
    assert "- device: L4" in notes


def chart(extension):
    return render_chart(extension, SPEC, pd.DataFrame(RECORDS), PROVENANCE)


def test_png():
    assert chart("png").startswith(b"\x89PNG")


def test_control_characters_in_a_name_do_not_stop_the_renderer():
    names = pd.DataFrame([{"name": "a\x1b\x00\uffffb"}])
    spec = SPEC | {"title": {"text": "Rate", "subtitle": ["From the trace \x07.json"]}}
    assert render_chart("png", spec, names, PROVENANCE).startswith(b"\x89PNG")
    assert "a���b" in render_chart("svg", spec, names, PROVENANCE).decode()


@pytest.mark.parametrize("extension", ["svg", "html"])
def test_a_chart_carries_its_provenance_and_no_live_markup(extension):
    text = chart(extension).decode()
    assert all(part in text for part in ("Predicted for L4", "torch=2.13.0", "m=1793"))
    assert "<script>alert" not in text and "<script src" not in text
