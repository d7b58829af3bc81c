"""The Learn page: hiding the answer, measuring, its links, and the lab report."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from helpers import settle
from page_helpers import APP, charts, control, labels, press, subtitles, text, visit
from streamlit.testing.v1 import AppTest

from perfcore import sources
from perfcore.lessons.lesson import course
from perfcore.lessons.outcome import Outcome
from perfcore.ui.frame.view import View
from perfcore.ui.learn import report

H100 = "recorded-h100-sxm"


def guess(app, typed="2"):
    if app.radio:
        app.radio[0].set_value(typed if typed != "2" else next(iter(lesson_of(app).choices)))
    else:
        app.main.text_input[0].set_value(typed)
    next(button for button in app.button if button.proto.is_form_submitter).click().run()
    assert not app.exception
    return app


def lesson_of(app):
    return next(each for each in course().values() if app.header[0].value.endswith(each.title))


def links(app):
    found = (link.proto for link in app.get("page_link"))
    return [(link.page or "overview", dict(parse_qsl(link.query_string))) for link in found]


def is_hidden(app):
    return not (app.metric or charts(app) or app.text or app.expander or links(app))


@pytest.fixture
def views(monkeypatch):
    """Those that pages have drawn."""
    drawn, make = [], View.__init__
    monkeypatch.setattr(View, "__init__", lambda view, *a: (make(view, *a), drawn.append(view))[0])
    return drawn


def check_lesson_and_link(name, source, views):
    app = visit("learn", lesson=name, source=source)
    assert is_hidden(app) and not views
    before = " ".join([text(app), app.code[0].value, app.subheader[0].value])
    guess(app)
    _, *answers = (metric.value for metric in app.metric)
    assert charts(app) and not app.error and not app.warning
    assert not any(f" {answer}" in before for answer in answers if answer != "–")
    row, (page, settings) = views[-1].focus[0], links(app)[0]
    opened = visit(page, unfold=False, **settings)
    assert not opened.warning and not opened.error
    assert (row.experiment, row.case) in [(each.experiment, each.case) for each in views[-1].focus]
    return app


@pytest.mark.parametrize("name", course())
def test_a_lesson_hides_its_answer_until_the_guess_and_links_to_its_settings(name, views):
    app = check_lesson_and_link(name, H100, views)
    assert labels(app)[-1] == "**Recorded**" and "job" not in app.session_state
    assert all(subtitle.startswith("Recorded on") for subtitle in subtitles(app))


@pytest.mark.long
@pytest.mark.parametrize("name", course())
@pytest.mark.parametrize("source", ["predicted-t4", "recorded-h200-sxm"])
def test_every_link_opens_on_other_cards(name, source, views):
    for page, settings in links(check_lesson_and_link(name, source, views))[1:]:
        opened = visit(page, unfold=False, **settings)
        assert settings["source"] == source and not opened.error
        assert not [each.value for each in opened.warning if "ignored" in each.value]
        assert not [each.value for each in opened.warning if "instead" in each.value]


@pytest.mark.long
@pytest.mark.parametrize("name", course())
def test_on_a_cpu_a_lesson_is_measured_or_a_recording_stands_in(name, views):
    settle(visit("learn", source="cpu"))
    app = settle(guess(visit("learn", unfold=False, lesson=name, source="cpu")))
    if more := [button for button in app.button if button.key == "measure"]:
        more[0].click()
        settle(app)
    origin = "Recorded" if course()[name].needs_gpu else "Measured"
    assert labels(app)[-1] == f"**{origin}**" and app.metric[-1].value != "–"
    row, (page, settings) = views[-1].focus[0], links(app)[0]
    visit(page, unfold=False, **settings | {"variants": row.variant})
    assert views[-1].focus[0].case == row.case


def test_a_hint_keeps_the_answer_hidden_and_a_guess_belongs_to_its_card():
    app = visit("learn", unfold=False, source=H100)
    assert guess(app, "nan").warning and is_hidden(app)
    assert guess(app, "2.5 ms").metric[0].value == "2.5 ms" and not app.warning
    assert is_hidden(visit("learn", source=H100))  # another viewer
    assert is_hidden(control(app.selectbox, "source.box").set_value("predicted-t4").run())
    control(app.selectbox, "source.box").set_value("predicted-h100-sxm").run()
    assert [app.metric[0].value, app.metric[-1].value] == ["2.5 ms", "–"]
    assert set(subtitles(app)) == {"Predicted for H100 SXM"}
    assert is_hidden(press(app, "Try again"))
    assert guess(app, "1,500").metric[0].value == "1.5 ms"
    app.button("next").click().run()
    assert is_hidden(app) and app.query_params["lesson"] == [*course()][1]


def test_the_page_also_runs_without_the_apps_navigation():
    app = AppTest.from_file(Path(APP).with_name("pages") / "learn.py", default_timeout=60)
    app.query_params["source"] = H100
    assert [page for page, _ in links(guess(app.run()))][:2] == ["memory", "overview"]


def test_damaged_progress_is_dropped_or_mended():
    app = visit("learn", unfold=False, source=H100)
    stored = {"reader": "Ann\ud83d", "guess roofline h100-sxm": None, "guess alignment h100-sxm": 7}
    app.session_state["notebook"].load(stored | {"guess fusion h100-sxm": "9"})
    assert not app.run().exception and is_hidden(app)
    assert app.sidebar.text_input[0].value == "Ann?"
    assert sum("✓" in button.label for button in app.sidebar.button) == 1


def test_nothing_is_measured_before_the_guess(source):
    def sizes():
        return {m.params["k"] for key, m in source.measurements("matmul").items() if key not in old}

    old = set(source.measurements("matmul"))  # a real card's tests share a store
    app = settle(visit("learn", unfold=False, lesson="alignment"))
    assert is_hidden(app) and not sizes()
    settle(guess(app, "waves"))
    assert sizes() == {1792, 1793, 1856}
    assert labels(app)[-1] == "**Measured**" and subtitles(app)[0].startswith("Live on")
    assert app.metric[-1].value != "–"


def test_an_unknown_card_is_measured_first_and_a_failure_leaves_the_prediction(pretend):
    gpu = pretend(name="NVIDIA Unheard-of")
    gpu.failing = ("relu",)
    app = settle(visit("learn", unfold=False))
    assert gpu.source.has_ceilings and not gpu.source.measurements("elementwise")
    settle(guess(app))
    assert app.warning and [metric.value == "–" for metric in app.metric] == [0, 0, 0, 1]
    outcome = Outcome(course()["roofline"], gpu.source)
    assert outcome.verdict(1e-4).subject == "predicted"
    assert len([*report.Entry(1, outcome, "2", "").doubts()]) >= 1
    counted = Outcome(course()["fusion"], gpu.source).answers[1]
    assert counted.value == 9 and counted.note != outcome.answers[1].note  # no ceiling sets a count


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.handle_starttag = lambda tag, attributes: self.tags.append(tag)
        self.handle_data = self.texts.append
        self.feed(html)


def test_the_readers_text_stays_text_in_the_report(monkeypatch):
    monkeypatch.setattr(report, "render_chart", lambda *chart: b"<svg></svg>")
    own = "</p><script>alert(1)</script> `x` {{ 7 * 7 }} & <img src=x>"
    outcome = Outcome(course()["fusion"], sources.RecordedSource("h100-sxm"))
    parsed = Parsed(report.document([report.Entry(5, outcome, "4", own)], own, 10))
    assert own in parsed.texts and not {"script", "img", "a", "link"} & {*parsed.tags}
    assert (parsed.tags.count("section"), parsed.tags.count("svg")) == (1, 2)
    assert {"4 kernels", "9 kernels"} <= {*parsed.texts}
