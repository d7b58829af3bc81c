"""The Inference page through AppTest."""

import json
from dataclasses import replace

import pytest
from inference_helpers import deploy
from page_helpers import charts, control, subtitles, text, visit
from page_properties import Screen
from test_infer import BENCH

import perfcore
from perfcore import sources, units
from perfcore.llm.configs import load
from perfcore.llm.inference.forward import decode
from perfcore.llm.serving import bench_results
from perfcore.ui.frame import downloads

PREDICTED = ["speed", "layers", "cards", "parallel"]
SIMULATED = ["batching", "paging", "speculation", "latency"]
VIEWS = PREDICTED + SIMULATED


def inference(**query):
    return visit("inference", **{"source": "predicted-h100-sxm", **query})


def figures(app):
    return {metric.label.replace("*", ""): metric.value for metric in app.metric}


def warnings(app):
    return " ".join(warning.value for warning in app.warning)


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_and_export_says_what_its_numbers_are(view, monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "table_menu", lambda _, *parts: exports.append(parts))
    app = inference(view=view, source="recorded-h200-sxm")
    kind = "predicted" if view in PREDICTED else "simulated"
    assert not app.error and not app.warning and len(app.metric) >= 3
    assert {subtitle.split()[0].lower() for subtitle in subtitles(app)} == {kind}
    assert len(charts(inference(view=view, unfold=False))) == 1
    assert any("=" in block.value for block in app.text)
    records, provenance, *_ = exports[0]
    assert provenance()["source"] == kind
    assert len(json.loads(json.dumps(records(), allow_nan=False))) == len(app.dataframe[0].value)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("model", ["gpt-oss-20b", "deepseek-v2-lite", "nemotron-3-nano-30b"])
def test_every_view_takes_windows_experts_latents_and_state(model, view):
    app = inference(view=view, model=model, cards=2, weights="fp8", cache="fp8")
    assert not app.error and not app.warning and app.dataframe
    assert "predicted only" in text(app)
    assert view in ("cards", "parallel") or subtitles(app)[0].endswith("for 2 × H100 SXM")


def test_controls_change_the_numbers_and_the_link():
    app = inference(batch=1)
    control(app.button_group, "inference.weights").set_value("int4").run()
    step = deploy("llama-3.1-8b", weights="int4", calibrated=True).time(decode(1, 2048))
    assert figures(app)["TPOT"] == units.duration(step.time_s)
    control(app.button_group, "inference.view").set_value("batching").run()
    assert not app.warning and "Gain" in figures(app)
    assert {"view", "weights"} <= set(app.query_params) and "batch" not in app.query_params


@pytest.mark.parametrize(
    "query",
    [
        {"view": "nope"},
        {"batch": 0},
        {"context": "1e99"},
        {"weights": "int3"},
        {"cards": 2, "hop_us": "nan"},
        {"view": "latency", "load": -1},
        {"view": "paging", "page_tokens": 0},
        {"view": "speculation", "draft": "gpt2"},
        {"slots": 4},
    ],
)
def test_a_bad_value_in_a_link_is_named_and_ignored(query):
    app = inference(**query)
    assert list(query)[-1] in warnings(app) and app.dataframe


def test_cards_that_do_not_divide_the_heads_are_refused():
    assert "choose 1, 2, 4, 8, 16, 32" in inference(cards=3).error[0].value


def test_a_model_that_does_not_fit_says_what_would(monkeypatch):
    screen = Screen(monkeypatch)
    screen.visit("inference", source="predicted-h100-sxm", model="llama-3.1-70b", view="parallel")
    assert screen.app.warning and "2 cards" in screen.figures("does not fit")["cures"]
    assert figures(screen.app)["Largest batch"] == "0"
    assert screen.figures("scaling")["fewest"] == 2
    assert "fits no card" in warnings(inference(model="deepseek-v3", view="cards"))
    assert "do not fit" in warnings(inference(model="llama-3.1-70b", view="speculation"))
    app = inference(model="llama-3.1-70b", view="latency")
    assert "Nothing can be served" in warnings(app) and not app.metric


def test_each_kind_of_card_is_exported_with_its_own_name_link_and_calibration(monkeypatch):
    screen = Screen(monkeypatch).visit("inference", view="cards", cards=2, source="predicted-t4")
    rows = {row["device"]: row for row in screen.export("Predictions by card", "csv")}
    assert [float(rows[name]["link (GB/s)"]) for name in ("H100 SXM", "RTX 4090")] == [450, 32]
    for key in ("h100-sxm", "h200-sxm", "t4"):
        card = sources.predicted(key).card()
        assert rows[card.device.name]["predictions"] == card.label
    document = screen.export("Predictions by card")
    assert document["gpu"] is document["calibration"] is None


def test_the_picture_of_batching_has_32_slots_of_each_policy():
    (picture,) = charts(inference(view="batching", slots=64, unfold=False)).values()
    assert set(picture.y) == {f"{p} {n}" for p in ("static", "in-flight") for n in range(1, 33)}


def test_slots_are_cut_to_what_memory_holds(monkeypatch):
    exports = []
    monkeypatch.setattr(downloads, "table_menu", lambda _, *parts: exports.append(parts))
    app = inference(view="batching", slots=256, prompt=20_000)
    provenance = exports[0][1]
    assert f"has {provenance()['settings']['slots']} slots instead of 256" in warnings(app)


def test_a_card_that_lacks_a_type_and_a_context_beyond_the_model_are_named():
    app = inference(source="predicted-t4", model="gpt2", weights="fp8", context=2000)
    assert all(words in warnings(app) for words in ("lacks bf16", "lacks fp8", "1,024 positions"))


def test_an_unstable_queue_shows_no_percentiles():
    app = inference(view="latency", load=80)
    static, in_flight = list(figures(app).values())[1:]
    assert static == "unstable" and in_flight.endswith("ms")
    assert list(figures(inference(view="latency", load=120)).values())[1:] == ["unstable"] * 2


@pytest.mark.parametrize("view", ["batching", "paging", "latency"])
def test_the_smallest_traffic(view):
    extra = {"latency": "between"} if view == "latency" else {}
    app = inference(view=view, slots=1, prompt=1, output=1, spread=0, **extra)
    assert not app.error and app.dataframe and "nan" not in text(app)


def test_an_unknown_family_has_no_times_and_its_words_are_not_markdown(monkeypatch):
    image = "![x](y)"
    known = load.from_preset("gpt2")
    unknown = replace(known, name=image, family="olmo", model=None, notices=(f"{image} said",))
    monkeypatch.setattr(load, "from_preset", lambda name: unknown)
    app = inference()
    assert "are unknown" in app.info[0].value and not app.metric
    assert image not in text(app).replace(f"`{image}`", "")
    assert app.text[0].value == f"{image} said"


def test_the_view_under_load_is_the_commands_answer():
    settings = {"engine": "sglang", "weights": "fp8", "ep": 2, "concurrency": 100}
    app = inference(view="load", model="mixtral-8x7b", cards=4, **settings)
    row = perfcore.infer("mixtral-8x7b", gpu="h100-sxm", tp=4, **settings)[0]
    assert not app.warning and figures(app)["TPOT"] == units.duration(row["tpot_s"])
    assert figures(app)["TTFT"] == units.duration(row["ttft_s"])
    app = inference(view="load", arrivals="rate", request_rate=999, unfold=False)
    assert app.warning and figures(app)["TTFT"] == units.UNKNOWN
    assert not inference(view="load", model="llama-3.1-70b").metric


def test_measured_runs_are_laid_over_the_prediction():
    app = inference(view="load", unfold=False)
    app.session_state["inference.bench"]["a.json"] = bench_results.parse(
        json.dumps(BENCH), "a.json"
    )
    (marks,) = charts(app.run()).values()
    assert marks[marks.kind == "measured"].y.tolist() == [2500]
    assert len(app.dataframe[0].value) == 1


def test_the_search_ranks_the_priced_cards():
    app = inference(view="cheapest", prices="l40s=1, h100-sxm=100", formats="fp8")
    assert figures(app)["Cheapest"] == "L40S" and len(app.dataframe[0].value) == 2
    assert inference(view="cheapest", prices="l4=1", tpot_ms=1).warning
    assert inference(view="cheapest", prices="l4").error


def test_a_checkpoint_starts_at_its_own_format(monkeypatch):
    config = load.presets()["llama-3.1-70b"] | {"quantization_config": {"quant_method": "awq"}}
    monkeypatch.setattr(load, "from_preset", lambda name: load.from_text(json.dumps(config)))
    app = inference(unfold=False)
    assert control(app.button_group, "inference.weights").value == "int4" and not app.warning
