"""The model picker, the Training page and the KV cache of a chosen model, through AppTest."""

import json
from dataclasses import replace

import page_helpers
import pytest
from page_helpers import charts, control, enter, press, subtitles
from page_properties import Screen
from test_model_command import server  # noqa: F401  (a stand-in Hub, with a token set)

from perfcore.hardware import catalogue
from perfcore.llm.configs import load, unknown
from perfcore.results import export
from perfcore.ui.frame import downloads

OLDEST = min(catalogue.catalogue().values(), key=lambda sheet: sheet.capability)
HOSTILE = "![x](x.png) a::b::c `**"


def visit(page, source="predicted-h100-sxm", **query):
    return page_helpers.visit(page, source=source, **query)


def go(app, page):
    app.switch_page(f"pages/{page}.py").run()
    assert not app.exception
    return app


def follow(app, page):
    """A click in the navigation, which clears the URL."""
    app.query_params.clear()
    return go(app, page)


def figures(app):
    return {metric.label.split("**")[1]: metric.value for metric in app.metric}


def text(app):
    blocks = (*app.markdown, *app.caption, *app.error, *app.warning, *app.info)
    return "\n".join(block.value for block in blocks)


def paste(app, config):
    app.text_area(key="picker.paste").set_value(json.dumps(config))
    return press(app, "Read")


def upload(app, name):
    return app.file_uploader[0].set_value((name, json.dumps(gpt2()).encode(), "text/plain")).run()


def gpt2(**changes):
    return json.loads(load.from_preset("gpt2").config_json) | changes


def test_the_default_step_fits_and_is_labelled_predicted():
    app = visit("training")
    assert not app.error and not app.warning
    assert sum(line.value.startswith("predicted") for line in app.caption) == len(app.metric)
    assert set(subtitles(app)) == {"Predicted for H100 SXM"}
    assert list(charts(visit("training", unfold=False))) == ["Time by operator"]


@pytest.mark.parametrize("source", ["predicted-h100-sxm", "predicted-a100-sxm-40gb"])
def test_the_presets_give_the_worked_figures_on_any_card(source):
    app = press(visit("training", source), "70B on 15T tokens")
    assert figures(app)["Time"] == "143.9 days"
    assert figures(visit("training", **app.query_params))["Time"] == "143.9 days"
    assert figures(press(app, "8 × 80 GB"))["Largest model"] == "40B"
    control(app.button_group, "training.view").set_value("step").run()
    assert "Peak memory" in figures(app) and not app.warning


def test_a_preset_keeps_an_uploaded_model_and_its_gpus_stay_with_its_view():
    app = upload(visit("training", model="upload"), "mine.json")
    assert "mine.json" in text(press(app, "8 × 80 GB"))
    control(press(app, "70B on 15T tokens").button_group, "training.view").set_value("step").run()
    assert "mine.json" in text(app) and set(subtitles(app)) == {"Predicted for H100 SXM"}
    control(app.button_group, "training.view").set_value("run").run()
    assert set(subtitles(app)) == {"Predicted for 1,024 × H100 SXM"}
    assert "mine.json" in text(follow(press(app, "70B on 15T tokens"), "inference"))
    assert not press(app, "Remove").metric


def test_a_model_too_large_shows_its_memory_and_the_change_that_fits():
    app = visit("training", model="llama-3.1-8b")
    assert figures(app)["Largest batch"] == "0" and next(iter(charts(app))) == "Peak memory"
    fits = app.dataframe[0].value.set_index("change")["fits"]
    assert list(fits[["as set", "checkpointing and 16-bit precision"]]) == ["no", "yes"]


@pytest.mark.parametrize(
    ("query", "said", "unsaid"),
    [
        ({"model": "mixtral-8x7b", "gpus": 16}, "approximate", "lacks bf16"),
        ({"source": "predicted-t4"}, "lacks bf16, so fp16 stands in", "450 GB/s"),
        ({"source": "predicted-rtx-4090", "gpus": 2}, "link of 17", "Between servers"),
    ],
)
def test_the_caveats_follow_the_settings(query, said, unsaid):
    words = text(visit("training", **query))
    assert said in words and unsaid not in words


@pytest.mark.parametrize(("gpus", "verdict"), [(13, "does not fit"), (14, "fits")])
def test_a_run_says_whether_the_state_fits(monkeypatch, gpus, verdict):
    query = {"view": "run", "model": "llama-3.1-70b", "gpus": gpus, "source": "predicted-h100-sxm"}
    screen = Screen(monkeypatch).visit("training", **query)
    assert screen.figures(verdict)["state_bytes"] == pytest.approx(16 * 70.55e9, rel=1e-3)


@pytest.mark.parametrize(
    ("page", "query"), [("training", {"view": "run"}), ("kv_cache", {"model": "gpt-oss-20b"})]
)
def test_predictions_are_not_drawn_as_the_points_that_mean_a_measurement(page, query):
    drawn = {kind for data in charts(visit(page, **query)).values() for kind in data.kind}
    assert "line" in drawn and "measured" not in drawn


@pytest.mark.parametrize(
    "query",
    [
        {"batch": "0"},
        {"seq": "1e99"},
        {"precision": "int4"},
        {"model": "/etc/config.json"},
        {"model": HOSTILE},
        {"colour": "red"},
        {"view": "run", "price": "nan"},
        {"view": "run", "peak": "0"},
    ],
)
def test_a_bad_link_names_the_setting_and_still_draws(query):
    app = visit("training", **query)
    (warning,) = app.warning
    assert [*query][-1] in warning.value and warning.value.count("`") == 2
    assert len(app.metric) == 4


@pytest.mark.parametrize(
    "query",
    [
        {"model": "deepseek-v3", "batch": 2**16, "seq": 2**24, "gpus": 2**20, "link_gb_per_s": 1},
        {"model": "nemotron-3-nano-30b", "batch": 1, "seq": 1, "checkpointing": True},
        {"view": "run", "model": "own", "parameters": 0, "tokens": 0, "price": 0},
        {"source": f"predicted-{OLDEST.key}"},
        {"view": "run", "gpus": 2**20, "memory": 1e5, "state": 1, "tokens": 1e7},
    ],
)
def test_extremes_draw(query):
    app = visit("training", **query)
    assert len(app.metric) == 4 and not app.error


@pytest.mark.parametrize(
    ("model", "context", "expected"),
    [
        ("llama-3.1-8b", 1024, "134,217,728 B"),
        ("deepseek-v3", 1024, "71,958,528 B"),
        ("gpt-oss-20b", 32768, "808,452,096 B  \nwindows capped; 1.61 GB if not"),
        ("qwen3.5-27b", 262144, f"{16 * 2**30:,} B"),
    ],
)
def test_the_cache_of_a_chosen_model(model, context, expected):
    app = visit("kv_cache", "recorded-h200-sxm", model=model, context=context)
    assert expected in text(app)
    assert ("Recurrent state" in figures(app)) == (model == "qwen3.5-27b")
    assert "Predicted for" in text(app) and "Recorded on" not in text(app)


def test_a_cache_beyond_the_model_and_the_card_says_so():
    app = visit("kv_cache", model="llama-3.1-405b", context=2**31, batch=2**20)
    assert "131,072 positions" in app.warning[0].value and figures(app)["Largest batch"] == "0"


def test_the_choice_carries_over_but_a_link_decides():
    app = visit("training", model="sliders", model_layers=3)
    assert "3 layers" in text(follow(app, "kv_cache"))
    assert app.run().query_params["model_layers"] == "3"
    control(app.selectbox, "kv_cache.model").set_value("gpt2").run()
    assert "`gpt2`" in text(follow(app, "training"))
    app.query_params = {"context": "64"}
    assert "cached" in figures(go(app, "kv_cache"))


def test_contradictory_sizes_are_named_and_can_be_put_right():
    app = visit("training", model="sliders", model_kv_heads=5, batch=2)
    assert "KV heads (5)" in app.error[0].value and "_" not in app.error[0].value
    assert not app.metric
    enter(app, "training.model_kv_heads", 4)
    assert app.metric and app.query_params["batch"] == "2"


def test_a_pasted_config_carries_over_and_its_text_is_never_markdown():
    app = visit("training", model="paste")
    assert app.info and not app.metric
    paste(app, gpt2(n_layer=HOSTILE))
    assert "n_layer" in app.error[0].value and app.error[0].value.count("`") == 2
    paste(app, gpt2(n_layer=5, architectures=[HOSTILE]))
    assert HOSTILE in app.text[0].value and "x.png" not in text(app)
    assert "5 layers" in text(follow(app, "kv_cache"))


def test_an_upload_is_read_and_its_name_stays_in_a_code_span():
    app = visit("kv_cache", model="upload")
    upload(app, HOSTILE)
    assert "`![x](x.png) a::b::c '**`, of the family `gpt2`" in text(app)
    assert "124M parameters" in text(follow(app, "training"))


def test_exports_name_an_uploaded_model_as_text(monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "table_menu", lambda _, *parts: exports.append(parts))
    app = visit("kv_cache", model="upload")
    upload(app, HOSTILE)
    records, provenance, *_ = exports[0]
    assert f"model_name={HOSTILE}, model_type=gpt2" in export.to_csv(records(), provenance())
    assert "![x](x.png)" not in export.to_markdown(records(), provenance())


def test_a_chart_is_exported_whatever_its_model_is_called(monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "chart_menu", lambda _, *parts: exports.append(parts))
    app = visit("kv_cache", model="upload")
    upload(app, "<b>\x1bc")
    spec, data, provenance = exports[0]
    svg = downloads.render_chart("svg", spec, data, provenance()).decode()
    assert "model_name=&lt;b&gt;�c" in svg


def test_the_hub_is_asked_once_on_request_and_without_the_token(server):  # noqa: F811
    app = visit("training", model="hub")
    app.text_input(key="picker.hub").set_value("us/open")
    assert server.requests == []
    press(press(app, "Fetch"), "Fetch")
    assert "Peak memory" in figures(app)
    assert [token for _, token in server.requests] == [None] * 4  # its side files too
    app.text_input(key="picker.hub").set_value("us/gated")
    assert "is gated" in press(app, "Fetch").error[0].value and "HF_TOKEN" not in text(app)


def test_a_family_without_layers_is_counted_once_and_says_what_is_unknown(monkeypatch):
    counted = []
    known = load.from_preset("gpt2")

    def count(name, kind, config):
        counted.append(kind)
        return replace(known, family=kind, model=None, active_parameters=None, exact=False)

    monkeypatch.setattr(unknown, "count", count)
    app = paste(visit("training", model="paste"), {"model_type": "novel"})
    assert "unknown" in app.info[0].value and "inexact" in text(app) and not app.metric
    control(app.button_group, "training.view").set_value("run").run()
    assert "Time" in figures(app) and "active" in app.warning[0].value
    assert "KV cache" in figures(follow(app, "kv_cache"))
    assert counted == ["novel"]


@pytest.mark.parametrize(
    ("query", "device"),
    [
        ({"source": "recorded-h200-sxm"}, "NVIDIA H200"),
        ({"source": "cpu"}, "H100 SXM"),
        ({"source": "cpu", "view": "run", "peak": 100}, "64 × 100 TFLOP/s, 85 GB"),
    ],
)
def test_exports_say_predicted_and_name_the_card_that_stands_in(monkeypatch, query, device):
    screen = Screen(monkeypatch).visit("training", **query)
    row = screen.export(next(iter(screen.tables())), "csv")[0]
    assert (row["source"], row["device"]) == ("predicted", device)
