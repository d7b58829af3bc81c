"""The Profiler page with a viewer's own trace, through AppTest."""

import gc
import io
import json
import time
import tomllib
import zipfile
from pathlib import Path

import page_helpers
import psutil
import pytest
from page_helpers import APP, charts, control
from page_properties import Screen
from trace_helpers import back_to_back, document, event, kernel, shapes

from perfcore.errors import PerfcoreError
from perfcore.runner.trace_analysis import Analysis
from perfcore.traces.files import LAUNCH_VARIABLE
from perfcore.traces.unpack import MAX_UNPACKED_BYTES

TABS = ["Summary", "Findings", "Roofline", "Tables", "Timeline", "Compare"]
HOSTILE = "![x](http://example.invalid/x)"
MEMORY = {"ph": "i", "name": "[memory]", "ts": 4, "args": {"Bytes": 8, "Device Type": 1}}
SLOW = document(
    [
        *back_to_back(
            ("aten::mm", shapes([8192, 768], [768, 50257]), HOSTILE, 6700),
            (HOSTILE, shapes([8]), "k", 10),
        ),
        event("user_annotation", f"ProfilerStep#{HOSTILE}", 0, 9000),
        event(HOSTILE, "unknown", 0, 1),
        kernel(8000, 5, HOSTILE),
        MEMORY,
    ],
    {"id": 0, "name": HOSTILE},
)


def visit():
    return page_helpers.visit("profiler", view="trace")


def loaded(app):
    for slot in ("trace.analysis", "trace.before"):
        if slot in app.session_state:
            app.session_state[slot].loading.result(60)
    assert not app.run().exception
    return app


def upload(app, *files, box=0):
    uploads = [(name, content, "application/json") for name, content in files]
    return loaded(app.file_uploader[box].set_value(uploads).run())


def tab(app, name):
    app.session_state["trace.tab"] = name
    assert not app.run().exception
    return app


def click(app, label):
    return next(button for button in app.button if label in button.label).click().run()


def markdown(app):
    kinds = (app.markdown, app.caption, app.error, app.warning, app.info, app.subheader)
    return " ".join(element.value for kind in kinds for element in kind)


def test_every_tab_agrees_with_its_exports_and_names_stay_text(monkeypatch):
    screen = Screen(monkeypatch)
    app = upload(visit(), (f"{HOSTILE}.json".replace("/", ""), SLOW))
    control(app.selectbox, "trace.gpu.box").set_value("h100-sxm").run()
    upload(app, ("before.json", document(back_to_back(("aten::mm", None, "k", 900)))), box=1)
    drawn = [{"The GPU's time", "Time by step"}, set()]
    drawn += [{"Most recoverable time", "Operators on the roofline"}, set(), {"Timeline", "Memory"}]
    for name, titles in zip(TABS, [*drawn, {"Largest changes by operator"}], strict=True):
        assert "example.invalid" not in markdown(tab(app, name))
        assert charts(app).keys() == titles and (app.dataframe or name == "Timeline")
        screen.app = app
        assert screen.faults() == []
        screen.drawn.metrics.clear()
        screen.drawn.takeaways.clear()
    assert "job" not in app.session_state  # nothing is measured


def test_a_finding_links_to_its_shape_on_a_page_that_takes_it():
    (link,) = tab(upload(visit(), ("t.json", SLOW)), "Findings").get("link_button")
    page, query = link.proto.url.split("?")
    matmul = page_helpers.visit(page, **dict(pair.split("=") for pair in query.split("&")))
    assert not (matmul.exception or matmul.warning or matmul.error)
    assert control(matmul.text_input, "matmul.n").value == "50257"


def test_search_and_zoom():
    app = tab(upload(visit(), ("t.json", SLOW)), "Tables")
    app.text_input(key="trace.search.tables").set_value("ATEN")
    assert list(tab(app, "Tables").dataframe[0].value["name"]) == ["aten::mm"]
    control(app.selectbox, "trace.gpu.box").set_value("h100-sxm")
    tab(app, "Roofline").text_input(key="trace.search.roofline").set_value("absent")
    assert ["reason" in table.value for table in tab(app, "Roofline").dataframe] == [True]
    click(tab(app, "Timeline"), "Zoom in")
    assert app.session_state["trace.window"] == pytest.approx((3.375e-3, 5.625e-3))


@pytest.mark.parametrize("events", [[], [event("cpu_op", "aten::add", 0, 5)], [kernel(0, 0)]])
def test_a_trace_with_little_in_it_still_draws(events):
    app = upload(visit(), ("t.json", document(events)))
    assert app.text[0].value.startswith(("Nothing was timed", "The trace has no GPU", "No launch"))
    for name in TABS if events else []:
        assert not tab(app, name).error


def test_a_bad_file_gets_one_line_and_the_others_are_read():
    app = upload(visit(), ("notes.txt", b"hello"), ("t.json", SLOW))
    assert [e.value.count("is not a torch.profiler trace") for e in app.error] == [1]
    assert app.metric[0].value == "6.71 ms"
    assert not visit().metric  # another viewer sees nothing of it


def test_the_example_and_a_file_named_at_launch_open(tmp_path, monkeypatch):
    (path := tmp_path / "launch.json").write_bytes(SLOW)
    monkeypatch.setenv(LAUNCH_VARIABLE, json.dumps([str(path)]))
    app = loaded(click(visit(), "Try an example"))
    assert "materialised_attention" in set(tab(app, "Findings").dataframe[0].value["finding"])
    app = loaded(click(click(app, "Remove"), "launch.json"))
    assert tab(app, "Summary").metric[0].value == "6.71 ms"


def test_removing_a_trace_removes_what_it_was_compared_with():
    app = upload(upload(visit(), ("t.json", SLOW)), ("before.json", SLOW), box=1)
    assert [name.value for name in app.sidebar.text] == ["t.json", "before.json"]
    assert not click(app, "Remove").metric
    assert [name.value for name in upload(app, ("u.json", SLOW)).sidebar.text] == ["u.json"]


def test_a_refused_upload_leaves_the_open_trace():
    app = upload(upload(visit(), ("t.json", SLOW)), *[("n.json", b"{}")] * 257)
    assert app.metric[0].value == "6.71 ms"


def test_the_server_takes_uploads_up_to_the_stated_limit():
    config = tomllib.loads(Path(APP).with_name(".streamlit").joinpath("config.toml").read_text())
    assert config["server"]["maxUploadSize"] * 2**20 >= MAX_UNPACKED_BYTES


def opened():
    before = set(psutil.Process().children())
    analysis = Analysis([("t.json", SLOW)])
    analysis.loading.result(60)
    (process,) = set(psutil.Process().children()) - before
    return analysis, process


def test_a_trace_leaves_with_its_viewer():
    analysis, process = opened()
    del analysis
    deadline = time.monotonic() + 60
    while process.is_running() and time.monotonic() < deadline:
        gc.collect()
    assert not process.is_running()


def test_a_killed_reader_is_reported():
    analysis, process = opened()
    process.kill()
    with pytest.raises(PerfcoreError, match=r"has ended|killed by signal"):
        analysis.window(analysis.labels[0], 0, 1)


def test_an_uploaded_archive_opens_as_its_traces():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("a.json", "b.json"):
            archive.writestr(name, document([kernel(10, 5)]))
    app = upload(visit(), ("job.zip", file.getvalue()))
    assert app.session_state["trace.analysis"].labels == ["a.json", "b.json"] and not app.error
