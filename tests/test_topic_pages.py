"""The pages of topics through AppTest."""

import pytest
from helpers import settle
from page_helpers import charts, control, labels, subtitles, text, visit
from page_properties import Screen

from perfcore import sources
from perfcore.experiments import registry
from perfcore.experiments.spec import needs_triton
from perfcore.hardware import local
from perfcore.results import recorded
from perfcore.results.types import Measurement

VIEWS = [
    (page.lower(), each.name)
    for page, drawn in registry.pages().items()
    for each in drawn
    if each.label and each.name != "fusion"
]
views = pytest.mark.parametrize(("page", "name"), VIEWS)
no_gpu = pytest.mark.skipif(bool(local.gpus()), reason="this machine has a GPU")


@views
def test_a_default_view_measures_by_itself_and_draws_every_section(page, name, pretend):
    if not local.gpus():
        pretend()
    app = settle(visit(page, experiment=name))
    assert not app.error and not app.warning
    assert "measured" in labels(app)[0] and subtitles(app)[0].startswith("Live on")
    assert any("=" in block.value for block in app.text)


@views
@pytest.mark.parametrize("source", ["predicted-t4", "recorded-h200-sxm"])
def test_what_was_not_measured_says_so(page, name, source):
    app = visit(page, unfold=False, experiment=name, source=source)
    kind = source.partition("-")[0] if registry.find(name).recorded else "predicted"
    assert not app.error and not app.warning
    assert not app.dataframe  # tables are folded
    if (name, source) == ("accumulation", "predicted-t4"):  # a T4 has no Triton
        (refusal,) = app.info
        assert needs_triton(sources.predicted("t4").device) in refusal.value
        assert not labels(app) and not charts(app)
    else:
        (subtitle,) = subtitles(app)
        assert kind in labels(app)[0] and subtitle.startswith(kind.capitalize())
        assert len(charts(app)) == 1


@no_gpu
def test_a_cpu_says_why_it_shows_another_card():
    app = visit("memory", experiment="latency")
    assert "This needs a GPU" in text(app) and "H100" in subtitles(app)[0]
    assert "job" not in app.session_state


@no_gpu
def test_more_ranks_than_gpus_turn_the_page_into_a_prediction(pretend):
    pretend()
    app = visit("collectives", ranks=8)
    assert "this machine has 1" in text(app) and subtitles(app)[0].startswith("Predicted")
    app.slider[0].set_value(8).run()
    assert "Hop 8 of 14" in text(app) and "and keeps it" in text(app)


def test_tabs_keep_each_experiments_settings_and_a_link_decides():
    def open_tab(name):
        return control(app.segmented_control, "tabs.experiment").set_value(name).run()

    app = visit("memory", experiment="coalescing", stride=5, source="predicted-h100-sxm")
    assert "One warp's read, with a stride of 5" in charts(app)
    assert labels(open_tab("tiling"))[0] == "**untiled**, predicted"
    assert "One warp's read, with a stride of 5" in charts(open_tab("coalescing"))
    app = visit("memory", experiment="![x](y)", source="predicted-h100-sxm")
    assert app.warning[0].value.startswith("`this page has no experiment")
    assert labels(app)[0] == "**read**, predicted"


@pytest.mark.parametrize(("ranks", "drawn"), [(1, 4), (2, 2), (3, 3), (16, 16), (64, 32)])
def test_the_rings_picture_follows_ranks(ranks, drawn):
    app = visit("collectives", ranks=ranks, source="predicted-h100-sxm")
    cells = charts(app)[f"What each of {drawn} ranks holds"].query("kind == 'cell'")
    assert len(cells) == drawn**2


def test_an_all_to_all_is_offered_and_drawn():
    app = visit("collectives", variants="all_to_all", source="predicted-h100-sxm")
    assert not app.warning and not app.exception
    drawn = charts(app)["NCCL's kernel time on 8 ranks, without Python's call"]
    assert set(drawn["series"]) == {"all_to_all"} and 5e-6 < drawn["y"].min() < 10e-6


def test_a_card_without_a_bandwidth_gives_its_time_once():
    app = visit("collectives", source="recorded-h100-sxm")
    assert all(text(app).count(f"{card.value} a call") == 0 for card in app.metric)


def test_a_numbers_bits(monkeypatch):
    screen = Screen(monkeypatch).visit("precision", experiment="formats", number="1e-8")
    app = screen.app
    assert "fp16" in screen.figures("underflow")["formats"] and "Exact arithmetic" in subtitles(app)
    app.text_input[0].set_value("70000").run()
    assert "fp16" in screen.figures("overflow")["formats"]
    assert "is not a number" in app.text_input[0].set_value("ten").run().error[0].value


def test_the_overview_leads_on_by_question_and_has_an_l2_roof():
    app = visit("overview", source="recorded-h100-sxm")
    assert {link.proto.page for link in app.get("page_link")} >= {"matmul", "training", "profiler"}
    marks = next(iter(charts(app).values()))
    l2, dram = (marks[marks.kind == kind].y.min() for kind in ("dotted", "ceiling"))
    assert l2 > dram


def test_probes_that_the_server_no_longer_holds_are_measured_again(pretend):
    source = pretend().source
    settle(visit("transfers", experiment="copies"))
    held = source.store._seen[Measurement, source._scope("copies")][1]
    probes = [row for row in source.measured_rows("copies") if row.is_probe]
    for row in probes:
        del held[row.measurement.key]
    assert probes and "(measured)" in text(settle(visit("transfers", experiment="copies")))
    assert sum(row.is_probe for row in source.measured_rows("copies")) == len(probes)


def test_a_recorded_topic_names_its_own_day_and_card():
    source, own = sources.RecordedSource("h200-sxm"), recorded.load("h200-sxm", "copies")
    assert f"machine on {own.date}" in text(visit("transfers", source="recorded-h200-sxm"))
    assert source.provenance("copies", {})["device"]["uuid"] == own.device.uuid
