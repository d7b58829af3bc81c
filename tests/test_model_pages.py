"""The model picker, the Training page and the KV cache of a chosen model, through AppTest."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from streamlit.testing.v1 import AppTest
from test_model_command import server  # noqa: F401  (a stand-in Hub, with a token set)

from perfcore import sources
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.llm.configs import load, unknown
from perfcore.results import export
from perfcore.ui.frame import downloads, planning

APP = str(Path(__file__).parents[1] / "app.py")
OLDEST = min(catalogue.catalogue().values(), key=lambda sheet: sheet.capability)
HOSTILE = "![x](x.png) a::b::c `**"


def visit(page, source="predicted-h100-sxm", **query):
    app = AppTest.from_file(APP, default_timeout=60)
    app.query_params.update({name: str(value) for name, value in query.items()}, source=source)
    return go(app, page)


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


def click(app, label):
    next(button for button in app.button if button.label == label).click().run()
    assert not app.exception
    return app


def paste(app, config):
    app.text_area(key="picker.paste").set_value(json.dumps(config))
    return click(app, "Read")


def gpt2(**changes):
    return json.loads(load.from_preset("gpt2").config_json) | changes


def test_the_default_step_fits_and_is_labelled_predicted():
    app = visit("training")
    assert not app.error and not app.warning
    assert all("predicted" in metric.label for metric in app.metric)
    assert "It fits" in text(app) and "limits the step" in text(app)
    titles = [json.loads(chart.proto.spec)["title"] for chart in app.get("vega_lite_chart")]
    assert {title["subtitle"][0] for title in titles} == {"Predicted for H100 SXM"}
    assert "MFU = " in app.text[0].value


@pytest.mark.parametrize("source", ["predicted-h100-sxm", "predicted-a100-sxm-40gb"])
def test_the_presets_give_the_worked_figures_on_any_card(source):
    app = click(visit("training", source), "70B on 15T tokens")
    assert figures(app)["Time"] == "143.9 days"
    assert figures(visit("training", **app.query_params))["Time"] == "143.9 days"
    assert figures(click(app, "8 × 80 GB"))["Largest model"] == "40B"
    app.button_group(key="training.view").set_value("step").run()
    assert "Peak memory" in figures(app) and not app.warning


def test_a_model_too_large_is_told_what_would_fit():
    app = visit("training", model="mixtral-8x7b")
    assert figures(app)["Largest batch"] == "0"
    assert "FSDP over 16 GPUs" in text(app) and "approximate" in text(app)
    assert "a card with room enough" in text(app)


@pytest.mark.parametrize(
    ("query", "said", "unsaid"),
    [
        ({}, "of the peak is activations", "only just"),  # 17.1 GB, against 14.8 GB of state
        ({"batch": 8}, "only just fits", "room enough"),
        ({"batch": 1, "seq": 16, "precision": "half"}, "over more GPUs would shrink", "16-bit"),
        ({"model": "llama-3.1-70b", "gpus": 8, "batch": 1}, "would divide further", "gathered"),
        (
            {"model": "llama-3.1-70b", "gpus": 4096, "batch": 1, "checkpointing": True},
            "more GPUs would not divide",
            "divide further",
        ),
        ({"source": "predicted-t4"}, "lacks bf16, so fp16 stands in", "450 GB/s"),
        ({"source": "predicted-rtx-4090", "gpus": 2}, "link of 32 GB/s", "Between servers"),
        ({"gpus": 16}, "Between servers", "lacks bf16"),
        ({"view": "run", "model": "llama-3.1-70b", "gpus": 1}, "needs 13.3 times these", "**fits"),
    ],
)
def test_the_advice_follows_the_numbers(query, said, unsaid):
    words = text(visit("training", **query))
    assert said in words and unsaid not in words


@pytest.mark.parametrize(
    ("page", "query"), [("training", {"view": "run"}), ("kv_cache", {"model": "gpt-oss-20b"})]
)
def test_predictions_are_not_drawn_as_the_points_that_mean_a_measurement(page, query):
    specs = [json.loads(chart.proto.spec) for chart in visit(page, **query).get("vega_lite_chart")]
    drawn = {layer["mark"]["type"] for spec in specs for layer in spec["layer"]}
    assert "line" in drawn and not drawn & {"circle", "point"}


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
    assert "131,072 positions" in app.warning[0].value and "no cache fits" in text(app)


def test_the_choice_carries_over_but_a_link_decides():
    app = visit("training", model="sliders", model_layers=3)
    assert "3 layers" in text(follow(app, "kv_cache"))
    assert app.run().query_params["model_layers"] == "3"
    app.selectbox(key="kv_cache.model").set_value("gpt2").run()
    assert "`gpt2`" in text(follow(app, "training"))
    app.query_params = {"context": "64"}
    assert "cached" in figures(go(app, "kv_cache"))


def test_contradictory_sizes_are_named_and_can_be_put_right():
    app = visit("training", model="sliders", model_kv_heads=5, batch=2)
    assert "num_key_value_heads" in app.error[0].value and not app.metric
    app.number_input(key="training.model_kv_heads").set_value(4).run()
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
    app.file_uploader[0].set_value((HOSTILE, json.dumps(gpt2()).encode(), "text/plain")).run()
    assert "`![x](x.png) a::b::c '**`, of the family `gpt2`" in text(app)
    assert "124M parameters" in text(follow(app, "training"))


def test_exports_name_an_uploaded_model_as_text(monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "table_menu", lambda _, *parts: exports.append(parts))
    app = visit("kv_cache", model="upload")
    app.file_uploader[0].set_value((HOSTILE, json.dumps(gpt2()).encode(), "text/plain")).run()
    ((records, provenance),) = exports
    assert f"model_name={HOSTILE}, model_type=gpt2" in export.to_csv(records(), provenance())
    assert "![x](x.png)" not in export.to_markdown(records(), provenance())


def test_a_chart_is_exported_whatever_its_model_is_called(monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "chart_menu", lambda _, *parts: exports.append(parts))
    app = visit("kv_cache", model="upload")
    app.file_uploader[0].set_value(("<b>\x1bc", json.dumps(gpt2()).encode(), "text/plain")).run()
    spec, data, provenance = exports[0]
    svg = downloads.render_chart("svg", spec, data, provenance()).decode()
    assert "model_name=&lt;b&gt;�c" in svg


def test_the_hub_is_asked_once_on_request_and_without_the_token(server):  # noqa: F811
    app = visit("training", model="hub")
    app.text_input(key="picker.hub").set_value("us/open")
    assert server.requests == []
    click(click(app, "Fetch"), "Fetch")
    assert "Peak memory" in figures(app)
    assert [token for _, token in server.requests] == [None]
    app.text_input(key="picker.hub").set_value("us/gated")
    assert "is gated" in click(app, "Fetch").error[0].value and "HF_TOKEN" not in text(app)


def test_a_family_without_layers_is_counted_once_and_says_what_is_unknown(monkeypatch):
    counted = []
    known = load.from_preset("gpt2")

    def count(name, kind, config):
        counted.append(kind)
        return replace(known, family=kind, model=None, active_parameters=None, exact=False)

    monkeypatch.setattr(unknown, "count", count)
    app = paste(visit("training", model="paste"), {"model_type": "novel"})
    assert "unknown" in app.info[0].value and "inexact" in text(app) and not app.metric
    app.button_group(key="training.view").set_value("run").run()
    assert "Time" in figures(app) and "active" in app.warning[0].value
    assert "KV cache" in figures(follow(app, "kv_cache"))
    assert counted == ["novel"]


def test_exports_say_predicted_and_a_stand_in_card_is_named():
    def plan(source):
        return planning.Plan("training", source, type("NoControls", (), {"values": {}})())

    assert plan(sources.RecordedSource("h200-sxm")).provenance()["source"] == "predicted"
    for device in (local.find("cpu"), Device("cuda", "NVIDIA A10G", 24 * 2**30)):
        stood_in = plan(sources.Source(device, None))
        assert "stands in" in stood_in.note and stood_in.label == "Predicted for H100 SXM"
