"""Every page through AppTest: live on the default device, recorded, and predicted."""

import pytest
from helpers import settle
from page_helpers import charts, control, enter, labels, press, subtitles, text, visit
from page_properties import Screen

from perfcore import sources
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.results import recorded
from perfcore.results.recorded import recorded_gpus

PAGES = ["overview", "matmul", "fusion", "attention", "kv_cache", "decode", "linear", "profiler"]
TINY_SWEEP = {"start": 32, "stop": 64, "step": 32, "size": 64, "variants": "torch"}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.grid
def test_a_page_measures_by_itself(page, monkeypatch):
    # torch.compile has its own test; here it would only add half a minute.
    query = {"fusion": {"variants": "eager,builtin"}, "matmul": TINY_SWEEP}.get(page, {})
    settle(visit(page, unfold=False, **query))
    screen = Screen(monkeypatch).visit(page, **query)
    app = screen.app
    assert not app.error and not app.warning
    assert "measured" in labels(app)[0]
    assert subtitles(app)[0].startswith("Live on")
    assert screen.tables() and screen.faults(sentences=False) == []  # they vary with the noise


@pytest.mark.parametrize("gpu", recorded_gpus())
@pytest.mark.parametrize("page", PAGES)
def test_a_recording_fills_the_default_view_and_never_passes_for_live(page, gpu):
    app = visit(page, unfold=False, source=f"recorded-{gpu}")
    assert not app.error and not app.warning
    assert "recorded" in labels(app)[0]
    assert not any("measured" in label for label in labels(app))
    assert subtitles(app)[0].startswith("Recorded on")
    assert "job" not in app.session_state


@pytest.mark.parametrize("page", PAGES)
def test_a_catalogued_card_is_predicted_only_and_without_bf16_opens_on_fp16(page):
    app = visit(page, unfold=False, source="predicted-t4")
    assert not app.error
    assert "fp16" in [each.value for each in (*app.segmented_control, *app.selectbox)]
    assert not any("measured" in label or "recorded" in label for label in labels(app))
    # No variant of Decode runs on a card this old.
    assert app.info if page == "decode" else subtitles(app)[0] == "Predicted for T4"


def test_a_preset_follows_the_source_until_a_setting_is_changed():
    app = press(visit("matmul", source="predicted-h100-sxm"), "Vocabulary 50257")
    assert control(app.text_input, "matmul.m").value == "8192"
    control(app.selectbox, "source.box").set_value("cpu").run()
    assert control(app.text_input, "matmul.m").value == "16"
    enter(app, "matmul.k", 64)
    control(app.selectbox, "source.box").set_value("recorded-h200-sxm").run()
    assert [control(app.text_input, f"matmul.{name}").value for name in "mk"] == ["16", "64"]


def marks(app, title, kind):
    data = charts(app)[title]
    return data[data.kind == kind]


@pytest.mark.parametrize(("tile", "cliff"), [("128x256", 2049), ("128x128", 1409)])
def test_a_chosen_tile_moves_the_boundary_and_both_drop_there(tile, cliff):
    app = press(visit("matmul", unfold=False, source="recorded-h200-sxm"), "Wave cliffs")
    control(app.selectbox, "matmul.tile").set_value(f"triton_{tile}").run()
    assert marks(app, "Arithmetic rate", "boundary").x.min() == cliff
    for kind in ("predicted", "measured"):
        ours = marks(app, "Arithmetic rate", kind).query(f"series == 'triton_{tile}'")
        rates = ours.set_index("x").y
        assert rates[cliff + 31] < 0.75 * rates[cliff - 1]


def test_the_online_softmax_agrees_with_the_ordinary_one_at_every_step():
    app = visit("attention", source="predicted-h100-sxm")
    for block, says in enumerate(["sets the maximum", "grew", "held", "grew"], start=1):
        app.segmented_control("softmax.block").set_value(block).run()
        output = next(t.value for t in app.text if "rescale" in t.value).split()[-1]
        assert says in text(app) and f"gives **{output}**" in text(app)


def test_fused_attentions_intensity_grows_and_naives_levels_off():
    lines = marks(visit("attention", source="predicted-h100-sxm"), "Arithmetic intensity", "line")
    intensity = lines.set_index(["series", "x"]).y
    assert intensity["fused", 4096] == 4096 / 2  # 4·S²·d FLOPs over 4·S·d elements of 2 bytes
    assert intensity["naive", 65536] == pytest.approx(128 / 2, rel=0.01)  # over 4·S² elements


def test_results_are_reused_until_asked_for_again():
    first = settle(visit("matmul", **TINY_SWEEP))
    second = visit("matmul", **TINY_SWEEP)
    assert second.session_state["job"].total == 0
    assert second.dataframe[-1].value.equals(first.dataframe[-1].value)
    next(b for b in second.button if b.label == "The selected point").click()
    assert len(settle(second).session_state["job"].results) == 1


def test_a_slow_sweep_waits_for_its_button_and_can_be_cancelled():
    settle(visit("overview"))
    app = visit("matmul", start=64, stop=463, step=1, size=64, layout="nn")
    next(button for button in app.button if button.label == "Cancel").click().run()
    job = app.session_state["job"]
    assert job.cancelled and job.done < job.total <= 400
    assert app.run().session_state["job"] is job
    app.button("measure").click().run()
    assert app.session_state["job"].total >= 399 - job.done
    next(button for button in app.button if button.label == "Cancel").click().run()


def test_running_out_of_memory_is_a_result():
    app = visit("attention", source="predicted-h100-sxm", seq=32768)
    assert app.metric[0].value == "out of memory"
    assert set(marks(app, "Peak memory", "cross").series) == {"naive"}
    assert not app.error


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ({"seq": "0"}, "seq must be a whole number from 1"),
        ({"seq": "![x](http://localhost/`x)"}, "got '![x](http://localhost/'x)'`"),
        ({"dtype": "fp9"}, "dtype must be one of"),
        ({"variants": "fast"}, "no variant 'fast'"),
        ({"colour": "red"}, "no setting 'colour'"),
    ],
)
def test_a_bad_link_gets_one_line_and_the_default(query, complaint):
    app = visit("attention", source="predicted-h100-sxm", **query)
    (warning,) = app.warning
    assert complaint in warning.value and warning.value.count("`") == 2
    assert app.text_input("attention.seq").value == "4096"
    assert subtitles(app)


@pytest.mark.parametrize(
    ("page", "query", "complaint"),
    [
        ("attention", {"kv_heads": 5}, "KV heads (5) must divide heads (16)"),
        ("matmul", {"dtype": "fp8"}, "A100 SXM 40 GB lacks fp8"),
        ("matmul", {"step": 1}, "the limit is 400"),
        ("matmul", {"start": 9000}, "before it starts"),
    ],
)
def test_impossible_settings_get_one_line_and_keep_the_controls(page, query, complaint):
    app = visit(page, source="predicted-a100-sxm-40gb", **query)
    (error,) = app.error
    assert complaint in error.value
    assert app.text_input


@pytest.mark.parametrize(
    ("page", "query"), [("matmul", {"m": 1793}), ("fusion", {"variants": "copy"})]
)
def test_a_link_setting_that_the_view_lacks_is_not_dropped_silently(page, query):
    (warning,) = visit(page, source="predicted-h100-sxm", **query).warning
    assert "this view has no" in warning.value


def test_an_unknown_card_borrows_no_figures(monkeypatch):
    unknown = Device("cuda", "NVIDIA Z1", 23 * 2**30, 80, (8, 6), 6 * 2**20, "GPU-unknown")
    monkeypatch.setattr(local, "gpus", lambda: (unknown,))
    monkeypatch.setattr(sources.Queue, "_next", lambda self, lane: None)  # it is not really there
    app = visit("overview")
    assert "not in the catalogue" in text(app)
    assert not app.metric
    assert visit("matmul").metric[0].value == "–"


@pytest.mark.gpu
def test_the_overview_shows_the_cards_state():
    card = settle(visit("overview")).text[0].value
    assert local.find().name in card
    assert all(name in card for name in ("SM clock", "Power", "Temperature", "Other processes"))
    assert "not reported" not in card


@pytest.mark.parametrize(("gpu", "is_named"), [("h100-sxm", True), ("h200-sxm", False)])
def test_a_recording_names_the_variant_that_only_another_holds(monkeypatch, gpu, is_named):
    held = {"h100-sxm": {"torch", "triton"}, "h200-sxm": {"torch", "triton", "cuda"}}
    monkeypatch.setattr(recorded, "variants", lambda gpu, _: held[gpu])
    app = visit("matmul", unfold=False, source=f"recorded-{gpu}")
    assert any("`cuda`" in each.value and "H200" in each.value for each in app.caption) == is_named
