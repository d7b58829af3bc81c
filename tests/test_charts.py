"""The shared charts, drawn by Vega-Lite itself, and their use on Matmul and Overview."""

import json
import re

import pytest
from page_helpers import charts, text, visit
from page_properties import Screen

from perfcore import units
from perfcore.analysis.causes import assumed_tile
from perfcore.experiments.sweeps import matmul_sweep
from perfcore.results.types import Point
from perfcore.sources import predicted
from perfcore.ui import why
from perfcore.ui.charts import plots
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.roofline import Roof, roofline, variant_roofline
from perfcore.ui.charts.style import BLUE, RED, Axis
from perfcore.ui.charts.sweep import MEMORY, RATE, sweep_chart
from perfcore.ui.matmul import tiles

vl_convert = pytest.importorskip("vl_convert")

NAME = "a\"b'\\ + datum.x]"  # it would end a string in an expression
COLOURS = {NAME: BLUE, "other": RED}
H100 = predicted("h100-sxm")


def square(size, **others):
    return {"m": size, "n": size, "k": size, "dtype": "bf16", "layout": "nt"} | others


def rows_along(sweep, variants=("torch", "triton")):
    return H100.predict([Point("matmul", sweep.at(x), variants) for x in sweep.positions()])


def drawn(chart):
    """Every item that Vega draws, as (its role, the item)."""
    data = {"values": json.loads(chart.data.to_json(orient="records"))}
    scene = vl_convert.vegalite_to_scenegraph(chart.spec | {"data": data, "width": 400})

    def walk(mark):
        for item in mark["items"]:
            yield mark["role"], item
            for inner in item.get("items", ()):
                yield from walk(inner)

    return list(walk(scene["scenegraph"]))


def both(mark, *arguments):
    return [mark(series, *arguments) for series in COLOURS]


@pytest.mark.parametrize(
    "chart",
    [
        plots.curves(
            "",
            "",
            (Axis(NAME, log=True), Axis(NAME)),
            COLOURS,
            [*both(plots.point, 1, 2, {"name": NAME}, "measured"), plots.level(1, NAME)],
            shapes={NAME: "diamond"},
        ),
        plots.bars("", "", Axis(NAME), COLOURS, both(plots.span, NAME, 0, 1, NAME)),
        plots.grid("", "", (NAME, NAME), COLOURS, both(plots.cell, 1, NAME, NAME)),
        roofline("", "", [Roof("", {NAME: 1e15}, 1e12)], COLOURS, both(plots.point, 9, 1e9, NAME)),
    ],
    ids=["curves", "bars", "grid", "roofline"],
)
def test_any_name_stays_text_and_each_series_is_in_the_legend_once(chart):
    items = drawn(chart)
    assert [item["text"] for role, item in items if role == "legend-label"] == [*COLOURS]
    assert [item["fill"] for role, item in items if role == "legend-symbol"] == [BLUE, RED]
    assert NAME in [item.get("text") for role, item in items if role != "legend-label"]


def test_a_zero_on_a_log_axis_does_not_blank_the_other_points():
    marks = [plots.point("other", x, y, kind="measured") for x, y in ((1, 0), (2, 10), (3, 100))]
    chart = plots.curves("", "", (Axis(""), Axis("", log=True)), COLOURS, marks, 300)
    assert [item["y"] for role, item in drawn(chart) if role == "mark"] == [300, 0]


def test_a_waterfall_runs_on_from_each_step_and_its_total_starts_at_zero():
    (row,) = H100.predict([Point("matmul", square(1793), ("torch",))])
    bars = why.waterfall(row, "predicted").data.query("kind == 'bar'")
    *steps, total = bars.itertuples()
    end_s = 0.0
    for step in steps:
        start_s, stop_s = (step.x2, step.x) if step.series == "saves" else (step.x, step.x2)
        assert start_s == pytest.approx(end_s)
        end_s = stop_s
    assert len(steps) > 2 and total.x == 0
    assert [end_s, total.x2] == pytest.approx([row.predicted_s] * 2, rel=0.002)


def test_bars_with_the_same_label_keep_their_own_rows():
    rows = [("x" * 99, {NAME: 1, "other": 2}), ("x" * 98, {NAME: 3}), ("x" * 99, {"other": 2})]
    chart = plots.stacked_bars("", "", Axis(""), COLOURS, rows)
    assert chart.data.groupby("y", sort=False).x2.max().tolist() == [3, 3, 2]


def test_tooltips_and_totals_are_in_the_units_of_the_axes():
    axes = Axis("Batch"), plots.SECONDS
    line = plots.curves("", "", axes, COLOURS, plots.line("other", [(4096, 0.0025)])).data
    assert line.tip.tolist() == ["other: 2.5 ms (Batch 4,096)"]
    bar = plots.stacked_bars("", "", plots.BYTES, COLOURS, [("a", {NAME: 1e9, "other": 5e8})]).data
    assert (bar.tip[1], bar.label[2]) == ("a, other: 500 MB", "1.5 GB")


def test_only_unsupported_variants_make_empty_charts():
    sweep = matmul_sweep(square(256, dtype="fp8", layout="nn"), "square", 256, 1024, 256)
    rows = rows_along(sweep, ("torch",))
    assert {row.status for row in rows} == {"unsupported"}
    assert all(sweep_chart(rows, sweep, Axis(""), metric).empty for metric in (RATE, MEMORY))
    assert bar_chart(rows[:1]).empty and variant_roofline(H100, rows, rows[:1], {}) is None


@pytest.mark.parametrize("size", [100, 1024, 1025, 1793, 5000])
def test_every_size_is_predicted_and_the_selected_one_lies_on_the_line(size):
    sweep = matmul_sweep(square(size), "square", 512, 2048, 256)
    rows = rows_along(sweep)
    data = sweep_chart(rows, sweep, Axis(""), RATE, bands=tiles.ALIGNMENT).data
    marks = data[data.kind.isin(["predicted", "ring"])].set_index(["series", "x"])
    assert marks.y.to_dict() == pytest.approx(
        {(r.variant, r.case.params["n"]): r.cost.flops / r.predicted_s / 1e12 for r in rows}
    )
    assert {x for _, x in marks[marks.kind == "predicted"].index} == {*sweep.values, size}


def test_the_vocabulary_line_reads_what_the_headline_does():
    query = {"axis": "n", "m": 8192, "n": 50257, "k": 768, "start": 50240, "stop": 50320, "step": 8}
    app = visit("matmul", unfold=False, source="predicted-a100-sxm-80gb", **query)
    line = charts(app)["Arithmetic rate"].query("kind == 'predicted' and x == 50257")
    assert [units.rate(1e12 * y) for y in line.y] == [metric.value for metric in app.metric[:2]]


@pytest.mark.parametrize("size", [1793, 2080, 4096])
def test_the_page_names_one_tile_for_cublas(size):
    app = visit("matmul", source="predicted-h100-sxm", size=size, variants="torch")
    plan = assumed_tile(*H100.predict([Point("matmul", square(size), ("torch",))]))
    specs = " ".join(str(json.loads(c.proto.spec)["title"]) for c in app.get("vega_lite_chart"))
    named = set(re.findall(r"\b\d{2,3}×\d{2,3}\b", f"{text(app)} {specs}"))
    assert named == {f"{plan.tile_m}×{plan.tile_n}"}


def test_a_split_tile_takes_an_sm_for_each_part():
    found = tiles.tiles_of(H100, square(128, k=65536), "torch")
    figures = tiles.finding(found).figures
    assert found.split > 1 and figures["waves"] == 1
    assert figures["busy"] == found.split * figures["tiles"]


def test_the_catalogue_is_exported_without_the_source_s_device_or_calibration(monkeypatch):
    screen = Screen(monkeypatch).visit("overview", source="recorded-h200-sxm")
    rows = {row["GPU"]: row for row in screen.export("Every catalogued card", "csv")}
    assert (rows["t4"]["device"], rows["t4"]["source"]) == (
        predicted("t4").device.name,
        "datasheet",
    )
    assert screen.export("Every catalogued card")["calibration"] is None
