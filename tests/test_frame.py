"""What the frame does for every page: controls, sections, tables, exports and labels."""

import pytest
from helpers import settle
from page_helpers import control, enter, labels, subtitles, visit
from page_properties import Screen

from perfcore.hardware import local
from perfcore.results import run_files
from perfcore.ui import why

H100, RECORDED = "predicted-h100-sxm", "recorded-h100-sxm"


def badge(app):
    return next(each.value for each in app.markdown if "-badge[" in each.value)


def test_slider_box_and_url_stay_together():
    app = enter(visit("matmul", unfold=False, source=H100), "matmul.size", 1793)
    assert control(app.select_slider, "matmul.size.slider").value == 1793
    assert app.query_params == {"size": "1793", "source": H100}
    control(app.select_slider, "matmul.size.slider").set_value(4096).run()
    assert control(app.text_input, "matmul.size").value == "4096"
    assert app.query_params == {"source": H100}


@pytest.mark.parametrize(
    ("page", "name", "typed", "value", "shown"),
    [
        ("fusion", "elements", "128mi", 2**27, "128 Mi"),
        ("fusion", "elements", "33554432", 2**25, "32 Mi"),
        ("fusion", "elements", "128 MB", 64 * 10**6, "64 M"),  # of bf16
        ("memory", "size_bytes", "3MiB", 3 * 2**20, "3 MiB"),
        ("attention", "seq", "17,980", 17980, "17980"),
        ("transfers", "size_bytes", "128 MB", 128 * 10**6, "128 MB"),
    ],
)
def test_sizes_are_typed_and_shown_with_their_prefixes(page, name, typed, value, shown):
    app = visit(page, unfold=False, source=H100)
    key = next(box.key for box in app.text_input if box.key.endswith(f".{name}"))
    assert enter(app, key, typed).query_params[name] == str(value)
    assert control(app.text_input, key).value == typed
    assert shown in control(app.select_slider, f"{key}.slider").options


@pytest.mark.parametrize(
    ("page", "query", "count"),
    [
        ("fusion", {}, "64 Mi"),
        ("fusion", {"dtype": "fp32"}, "32 Mi"),
        ("fusion", {"experiment": "sigmoids"}, "32 Mi"),
        ("memory", {"experiment": "coalescing"}, "32 Mi"),
    ],
)
def test_a_link_may_give_elements_as_a_size(page, query, count):
    app = visit(page, unfold=False, source=H100, elements="128MiB", **query)
    (box,) = (box for box in app.text_input if box.key.endswith(".elements"))
    assert not app.warning and box.value == count


def test_every_variant_has_a_card():
    app = visit("precision", unfold=False, source=H100)
    assert [label.split("**")[1] for label in labels(app)] == app.pills[0].value


def test_a_mistyped_value_stays_in_its_box_and_the_page_keeps_the_last_one():
    app = enter(visit("attention", unfold=False, source=H100, seq=1000), "attention.seq", "1o24")
    (error,) = app.error
    assert error.value.startswith("Sequence length must") and app.query_params["seq"] == "1000"
    assert control(enter(app, "attention.batch", 2).text_input, "attention.seq").value == "1o24"
    assert not enter(app, "attention.seq", 1024).error and app.query_params["seq"] == "1024"


def test_a_request_with_an_older_address_undoes_nothing():
    app = visit("matmul", unfold=False, source=H100, size=1000)
    older = dict(app.query_params)
    enter(app, "matmul.size", 3001).query_params = older
    assert app.run().query_params["size"] == "3001"


def test_a_section_is_not_computed_until_it_is_opened(monkeypatch):
    drawn = []
    monkeypatch.setattr(why, "show", drawn.append)
    app = visit("decode", unfold=False, source=H100)
    assert not drawn and not app.dataframe and len(subtitles(app)) == 1
    app.toggle("unfold").set_value(True).run()
    assert len(drawn) == 1 and app.dataframe


def test_the_export_is_the_sorted_table_and_each_row_has_its_own_source(monkeypatch):
    screen = Screen(monkeypatch).visit("attention", source=RECORDED, seq=3000)
    screen.app.session_state["table Results.sort"] = ("rate (TFLOP/s)", True)
    screen.app.run()
    rows = screen.export("Results", "csv")
    rates = [float(row["rate (TFLOP/s)"] or 0) for row in rows]
    assert rates == sorted(rates, reverse=True) and rates[0] > 100 and not rates[-1]
    assert rates == list(screen.tables()["Results"]["rate (TFLOP/s)"].fillna(0))
    in_base_units = [row["rate_flops_per_s"] or 0 for row in screen.export("Results")["rows"]]
    assert in_base_units == pytest.approx([rate * 1e12 for rate in rates], rel=1e-4)
    by_length = {row["seq"]: (row["source"], row["status"]) for row in rows}
    assert by_length["3000"] == ("predicted", "predicted")
    assert by_length["4096"] == ("recorded", "ok")


@pytest.mark.parametrize("extension", ["json", "csv"])
def test_the_run_file_opens_with_its_measurements(monkeypatch, extension):
    screen = Screen(monkeypatch).visit("attention", source=RECORDED, seq=256 + 8)
    timed = screen.tables()["Results"]["measured (µs)"].dropna()
    text = screen.drawn.exports["Results Run file", extension]()
    opened = run_files.parse(text.encode(), f"run.{extension}").measurements
    times_us = sorted(each.time_s * 1e6 for each in opened if each.time_s)
    assert times_us == pytest.approx(sorted(timed), rel=1e-4)
    assert {name for each in opened for name in each.params} == set(
        screen.drawn.view.focus[0].case.params
    )


def test_pure_predictions_are_never_titled_recorded(monkeypatch):
    screen = Screen(monkeypatch).visit("attention", source=RECORDED, batch=3)
    assert not any("Recorded" in title for title in (badge(screen.app), *subtitles(screen.app)))
    assert screen.export("Results")["source"] == "predicted"
    # Off the recorded sizes, the bars are predicted, and the sweep beneath them is recorded.
    app = visit("fusion", source=RECORDED, elements=123_456_789)
    assert "Predicted for" in badge(app) and subtitles(app)[0].startswith("Predicted for")
    assert any(subtitle.startswith("Recorded on") for subtitle in subtitles(app))


@pytest.mark.parametrize(
    ("page", "variants"),
    [("matmul", "triton"), ("attention", "cudnn,triton"), ("fusion", "triton")],
)
def test_only_unsupported_variants_give_the_reason_in_place_of_a_chart(page, variants):
    app = visit(page, source="predicted-t4", variants=variants)
    (info,) = app.info
    table = app.dataframe[0].value
    assert set(table["status"]) == {"unsupported"} and not app.error and not subtitles(app)
    assert all(reason in info.value for reason in table["reason"])
    assert app.pills


@pytest.mark.parametrize("page", ["matmul", "training", "runs", "health", "your_code"])
def test_every_page_opens_by_saying_that_the_gpu_is_not_used(monkeypatch, page):
    monkeypatch.setattr(local, "cpu_notice", lambda: "On the CPU")
    assert visit(page, unfold=False, source=H100).warning[0].value == "On the CPU"


def test_the_selected_point_is_shown_by_the_run_that_asked_for_it(pretend):
    pretend()
    app = settle(visit("matmul", unfold=False))
    assert "measured" in labels(enter(app, "matmul.size", 3001))[0]


def test_compiled_variants_start_by_themselves_and_arrive_last(pretend):
    pretend()
    job = settle(visit("fusion", unfold=False)).session_state["job"]
    timed = [result.variant for result in job.results if hasattr(result, "time_s")]
    count = timed.count("eager")
    assert count > 5 and timed[-count:] == ["compiled"] * count
