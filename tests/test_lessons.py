"""The lessons' files, their answers on different cards, and the reading of guesses."""

import ast
from string import Formatter

import jinja2.meta
import pytest
from helpers import finish
from topic_helpers import awaits_recording

from perfcore import sources
from perfcore.errors import InputError
from perfcore.hardware import catalogue
from perfcore.lessons import guesses
from perfcore.lessons.figures import EXPRESSIONS
from perfcore.lessons.lesson import course
from perfcore.lessons.outcome import Outcome
from perfcore.results.recorded import recorded_gpus

each_lesson = pytest.mark.parametrize("name", course())


def on(name, gpu):
    kind, _, key = gpu.partition("recorded-")
    return Outcome(course()[name], sources.predicted(gpu) if kind else sources.RecordedSource(key))


def values(name, gpu):
    return [answer.value for answer in on(name, gpu).answers]


def fields(*texts):
    return [field for text in texts for _, field, _, _ in Formatter().parse(text) if field]


@each_lesson
def test_every_name_in_a_lesson_has_a_value(name):
    """A figure that is unknown only drops its sentence, so a slip would pass unseen."""
    lesson, outcome = course()[name], on(name, "recorded-h200-sxm")
    assert bool(lesson.number) != bool(lesson.choices)
    assert 1 <= len(outcome.fill(lesson.code).splitlines()) <= 10
    if lesson.language == "python":
        ast.parse(outcome.fill(lesson.code))
    assert len([*outcome.arithmetic()]) == len(lesson.arithmetic.strip().splitlines())
    assert outcome.fill(lesson.principle)
    measured = outcome.figures["measured"]
    assert lesson.figures.keys() <= measured.keys()
    for remark in lesson.findings:
        assert measured[remark.when] in (True, False)
        assert measured.fill(remark.text)
    used = [*lesson.figures.values(), *(each.when for each in lesson.findings)]
    used += [choice.when for choice in lesson.choices.values()]
    used += fields(lesson.intro, lesson.code, lesson.arithmetic, *(f.text for f in lesson.findings))
    used += fields(*lesson.further.values())
    used += [lesson.number.value, lesson.number.measured or "0"] if lesson.number else []
    names = jinja2.meta.find_undeclared_variables(EXPRESSIONS.parse("{{" + ",".join(used) + "}}"))
    assert lesson.figures.keys() <= names


@each_lesson
@pytest.mark.parametrize("gpu", recorded_gpus())
def test_the_recordings_hold_every_lesson_and_agree_with_its_prediction(name, gpu):
    outcome = on(name, f"recorded-{gpu}")
    for row in (*outcome.rows, *outcome.swept):
        assert row.measurement or awaits_recording(gpu, row.experiment.name, row.variant)
    _, predicted, recorded = outcome.answers
    assert (predicted.origin, recorded.origin) == ("predicted", "recorded")
    if outcome.lesson.choices:
        assert recorded.value == predicted.value
    elif isinstance(recorded.value, list):
        assert recorded.value[0] <= predicted.value < recorded.value[1]
    else:
        assert recorded.value == pytest.approx(predicted.value, rel=0.1)


def check_predicted_only(gpu):
    for name, lesson in course().items():
        outcome = on(name, gpu)
        bound, predicted, measured = outcome.answers
        assert bound.value and predicted.value and measured.value is None, name
        origins = {finding.origin for finding in outcome.findings()}
        assert origins - {""} == {"predicted"} == {outcome.origin}
        guess = predicted.value if lesson.number else predicted.value[0]
        verdict = outcome.verdict(guess)
        assert (verdict.subject, verdict.cause) == ("predicted", "right")
        assert all(map(outcome.fill, (lesson.intro, lesson.code, lesson.question)))


@pytest.mark.parametrize("gpu", ["t4", "h100-sxm", "b200"])
def test_a_prediction_never_passes_for_a_measurement(gpu):
    check_predicted_only(gpu)


@pytest.mark.long
def test_every_catalogued_card_has_every_answer():
    for gpu in catalogue.catalogue():
        check_predicted_only(gpu)


def test_the_worked_figures():
    assert values("roofline", "a100-sxm-40gb")[0] == pytest.approx(8 * 2**26 / 1555e9)
    assert values("tensor-cores", "a100-sxm-40gb")[0] == pytest.approx(312 / 19.5, rel=0.01)
    assert values("fusion", "recorded-h100-sxm") == [1, 9, 9]
    assert values("decode", "a100-sxm-40gb")[0] == pytest.approx(1 / 201, rel=0.01)
    assert values("checkpointing", "a100-sxm-40gb")[0] == pytest.approx(8 / 6, rel=0.01)
    # Two tensors of 4 · 16 · S² scores, at 2 bytes each, fill the card.
    for gpu in ("t4", "b200"):
        fills = (sources.predicted(gpu).device.capacity_bytes / 256) ** 0.5
        assert 0.97 * fills < values("attention", gpu)[1] < fills


@pytest.mark.parametrize(
    ("gpu", "waves", "cause"),
    [
        ("a100-sxm-40gb", 2, "both"),
        ("recorded-h100-sxm", 1, "alignment"),
        ("rtx-4090", 1, "alignment"),
    ],
)
def test_why_1793_is_slow_depends_on_the_card(gpu, waves, cause):
    outcome = on("alignment", gpu)
    counts = outcome.figures["counts"]
    assert (counts["even_tiles.tiles"], counts["odd_tiles.tiles"]) == (98, 120)
    assert counts["odd_tiles.waves"] == waves
    right = [name for name in outcome.lesson.choices if outcome.verdict(name).cause == "right"]
    assert right == [cause]


def test_a_guess_is_judged_by_its_ratio_to_the_measurement():
    outcome = on("roofline", "recorded-h100-sxm")
    time_s = outcome.rows[0].time_s
    verdicts = [outcome.verdict(factor * time_s) for factor in (0.25, 0.9, 1, 3)]
    assert [verdict.cause for verdict in verdicts] == ["low", "close", "right", "high"]
    assert verdicts[0].figures["ratio"] == pytest.approx(4) and verdicts[0].subject == "recorded"
    assert on("attention", "recorded-h100-sxm").verdict(2e4).subject == "predicted"  # only a range


READ = {
    "count": {"1,500": 1500, "1 500": 1500, "1,234,567.5": 1234567.5, "1.500,5": 1500.5}
    | {"32k": 32e3, "32 Ki tokens": 32768, "1e3": 1e3, "1.5M": 1.5e6, " 9 Kernels. ": 9}
    | {"~20K": 2e4, "about 12": 12, "2^15": 32768, "18\N{NARROW NO-BREAK SPACE}000": 18e3},
    "time": {"2.5 ms": 2.5e-3, "2,5ms": 2.5e-3, "200": 2e-4, "180 µs": 1.8e-4, "180 μs": 1.8e-4}
    | {"180us": 1.8e-4, "1e-3 s": 1e-3, "2 seconds": 2, "0,250 ms": 2.5e-4, ".5 MS": 5e-4},
    "ratio": {"3x": 3, "3×": 3, "x3": 3, "3 times faster": 3, "4/3": 4 / 3, "2k x": 2e3},
    "share": {"0.3%": 0.003, "50": 0.5, "5 percent": 0.05, "1/200": 0.005},
}


@pytest.mark.parametrize("unit", READ)
def test_guesses_as_people_type_them(unit):
    assert {text: guesses.read(text, unit) for text in READ[unit]} == pytest.approx(READ[unit])


def test_slower_and_faster_are_read_against_the_question():
    as_fast, as_long = course()["tensor-cores"], course()["checkpointing"]
    assert [as_fast.read(text) for text in ("4", "4x faster", "4x Slower")] == [4, 4, 0.25]
    assert [as_long.read(text) for text in ("4", "4x faster", "4x Slower")] == [4, 0.25, 4]


@pytest.mark.parametrize("unit", READ)
def test_what_is_not_a_guess_gets_a_hint(unit):
    texts = ["", "  ", "many", "nan", "inf", "-inf", "-3", "−3", "0", "1e999", "1e-99", "1/0", "."]
    texts += ["1,2,3", "2 3", "10-20", "3 GB", "5 min", "10²", "9" * 5000, "9^999", "<b>3</b>"]
    texts += ["3x", "32k"] if unit == "time" else ["2.5 ms"]
    for text in texts:
        with pytest.raises(InputError):
            pytest.fail(f"{text!r} was read as {guesses.read(text, unit)}")


def test_a_live_card_measures_every_lesson(source):
    for name, lesson in course().items():
        finish(source.measure("test", source.rows(Outcome(lesson, source).points)))
        outcome = Outcome(lesson, source)
        assert outcome.origin == "live" and all(row.measurement for row in outcome.rows), name
        assert "measured" in {finding.origin for finding in outcome.findings()} or (
            lesson.memory_along and source.device.uuid == "GPU-pretend"  # it reports no memory
        )
        assert outcome.answers[-1].value or lesson.memory_along, name
