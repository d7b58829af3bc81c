import json
import sqlite3
from contextlib import closing

import page_helpers
import pytest
from page_helpers import control
from run_helpers import HOSTILE, add, run_file, timed

from perfcore import sources
from perfcore.results import history
from perfcore.ui.runs import cache


@pytest.fixture
def store(pretend):
    pretend()
    return sources.results()


def visit(page="runs", **query):
    return page_helpers.visit(page, **query)


def titles(app):
    return [json.loads(chart.proto.spec)["title"]["text"] for chart in app.get("vega_lite_chart")]


def upload(app, **files):
    named = [(f"{name}.json", data, "application/json") for name, data in files.items()]
    assert not app.file_uploader[0].set_value(named).run().exception


def tick(app, *rows, click=None):
    """AppTest forgets a table's selection after each run."""
    key, selection = app.dataframe[0].key, {"selection": {"rows": list(rows)}}
    app.session_state[key] = selection
    app.run()
    if click:
        app.session_state[key] = selection
        next(button for button in app.button if button.label == click).click().run()
    assert not app.exception


def test_it_opens_on_the_two_recordings(store):
    app = visit()
    assert not app.error and not app.warning
    assert app.main.text[0].value.startswith("A: H100 SXM (recorded)")
    assert app.metric[0].value.startswith("-")
    assert [title.split()[0] for title in titles(app)] == ["Every", "Times", "Change"]
    assert len(app.dataframe[0].value) == min(2000, history.recording("h100-sxm").run.size)
    control(app.selectbox, "runs.experiment").select("ceilings").run()
    assert titles(app) == ["Every case", "Times of ceilings"]


def test_an_upload_is_one_viewers_until_it_is_imported(store):
    app = visit(view="list")
    upload(app, mine=run_file(timed(experiment="plugin")), bad=b"{}")
    assert "bad.json" in app.error[0].value
    assert "upload" in list(app.dataframe[0].value["kind"])
    other = visit(view="list", b="upload-1")
    assert len(other.dataframe[0].value) == 2 and "there is no run" in other.warning[0].value
    tick(app, 0, click="Import")
    assert list(other.run().dataframe[0].value["kind"]) == ["recorded", "recorded", "imported"]
    assert control(app.selectbox, "runs.b").value == "1"


def test_viewers_share_a_comparison_but_never_each_others_uploads(store, monkeypatch):
    made, comparison = [], cache.Comparison
    monkeypatch.setattr(cache, "Comparison", lambda *runs: made.append(1) or comparison(*runs))
    add(store, timed())
    apps = [visit(a="1", b="1") for _ in range(2)]
    assert len(made) == 1
    for app, time_s in zip(apps, (2.0, 3.0), strict=True):
        upload(app, mine=run_file(timed(1, time_s)))
    assert [app.metric[0].value for app in apps] == ["+100%", "+200%"]
    page_helpers.press(apps[0], "Remove")
    assert control(apps[0].selectbox, "runs.b").value == "h200-sxm" and not apps[0].warning


def test_the_noise_beside_a_fall_in_time_is_a_fall_too(store):
    app = visit(view="list")
    upload(app, a=run_file(timed(timing="host")), b=run_file(timed(1, 0.79)))
    control(app.segmented_control, "runs.view").set_value("compare").run()
    (row,) = app.dataframe[0].value.to_dict("records")
    assert (row["verdict"], row["change (%)"], row["noise (%)"]) == ("faster", -21, 20)


def test_a_link_cannot_name_a_file_on_the_server(store, tmp_path):
    (path := tmp_path / "secret.json").write_bytes(run_file(timed()))
    app = visit(view="list", a=str(path))
    assert "there is no run" in app.warning[0].value
    assert control(app.selectbox, "runs.a").value == "h100-sxm"


def test_hostile_names_of_an_unknown_experiment_compare_and_stay_text(store):
    def file(time_s):
        names = {"experiment": HOSTILE, "variant": HOSTILE}
        rows = [timed(1, time_s, params={HOSTILE: m}, **names) for m in (1, 2, 3)]
        return run_file(*rows, name=HOSTILE, device={"name": HOSTILE}, versions={"torch": HOSTILE})

    app = visit(view="list")
    upload(app, a=file(1.0), b=file(1.5))
    control(app.segmented_control, "runs.view").set_value("compare").run()
    assert app.metric[0].value == "+50.0%" and len(titles(app)) == 3
    assert list(app.dataframe[0].value["verdict"]) == ["regression"] * 3
    assert not any("example.invalid" in each.value for each in (*app.markdown, *app.caption))


def test_naming_and_deleting_after_confirmation(store):
    add(store, timed())
    app = visit(view="list", b="1")
    tick(app, 2)
    app.text_input[0].set_value("before")
    app.session_state[app.dataframe[0].key] = {"selection": {"rows": [2]}}
    next(button for button in app.button if button.label == "Save").click().run()
    assert [run.name for run in history.in_store(store)] == ["before"]
    tick(app, 0, 2)
    assert history.in_store(store) and "cannot be undone" in app.markdown[-1].value
    tick(app, 0, 2, click="Delete 1 run")
    assert history.in_store(store) == [] and len(app.dataframe[0].value) == 2
    assert not app.warning


def test_runs_with_nothing_in_common_say_why(store):
    add(store, timed(experiment="plugin"))
    app = visit(a="1")
    assert not app.metric and "no case in common" in app.main.text[1].value


@pytest.mark.parametrize("page", ["runs", "training"])
def test_pages_work_beside_a_newer_store(store, page):
    add(store, timed())
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA user_version = 99")
    app = visit(page)
    assert "from a newer version" in app.warning[0].value
    assert app.metric and not app.error


def test_a_page_tells_of_a_damaged_store_until_dismissed(store):
    add(store, timed())
    store.path.write_bytes(b"x" * 5000)
    app = visit(view="list")
    assert "set aside" in app.warning[0].value
    next(button for button in app.button if button.label == "Dismiss").click().run()
    assert not app.warning and "results.damaged-" in app.caption[-1].value
