"""A lesson on one card: what is asked, the answer three ways, and how a guess compares."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from string import Formatter
from typing import Any, NamedTuple, get_args
from urllib.parse import parse_qsl

from perfcore import units
from perfcore.experiments.sweeps import Sweep, declared_sweep
from perfcore.findings import Finding, listed, words
from perfcore.lessons import guesses
from perfcore.lessons.figures import Basis, Figures, UnknownError, bound_s
from perfcore.lessons.lesson import Guess, Lesson, Remark
from perfcore.sources import Source


class Answer(NamedTuple):
    """`value` is a number, a range of two, the names of the right choices, or None if unknown."""

    origin: str  # roofline or bound, predicted, measured or recorded
    value: Any
    note: str


class Link(NamedTuple):
    page: str
    settings: dict[str, str]


class Outcome:
    """It reads what the source has measured so far, and starts nothing."""

    def __init__(self, lesson: Lesson, source: Source) -> None:
        self.lesson, self.source = lesson, source
        self.measured = "recorded" if source.kind == "recorded" else "measured"
        self.points = lesson.points(source.device)
        self.sweep: Sweep | None = None
        if axis := lesson.memory_along:
            first = self.points[0]
            self.sweep = declared_sweep(lesson.declaration, first.params, axis, source.device)
            along = replace(first, variants=tuple({r.variant: r for r in lesson.runs.values()}))
            self.points += [replace(along, params=self.sweep.at(x)) for x in self.sweep.values]
        rows, runs = source.rows(self.points), len(lesson.runs)
        self.rows, self.swept = rows[:runs], rows[runs:]
        self.figures = {b: Figures(lesson, self.rows, self.swept, b) for b in get_args(Basis)}
        # What is shown before the guess comes from these, which hold no time and no measurement.
        self.fill = self.figures["counts"].fill

    @property
    def lacks_ceilings(self) -> bool:
        """Whether the device's peak rates, which the question may quote, are still unknown."""
        return bound_s(self.rows[0]) is None

    @property
    def origin(self) -> str:
        """The source's kind, unless nothing of this lesson was measured."""
        return self.source.kind if any(row.measurement for row in self.rows) else "predicted"

    @property
    def labels(self) -> list[str]:
        return [self.fill(run.label) for run in self.lesson.runs.values()]

    def link(self, text: str) -> Link:
        page, _, query = text.format_map(self.figures["counts"]).partition("?")
        return Link(page, dict(parse_qsl(query)))

    def shown(self, value: Any) -> str:
        """A guess, or an answer's value."""
        if value is None:
            return units.UNKNOWN
        parts = value if isinstance(value, list) else [value]
        if not (number := self.lesson.number):
            return listed([self.fill(self.lesson.choices[name].text) for name in parts], "or")
        text = " to ".join(guesses.shown(part, number.unit) for part in parts)
        return f"{text} {self.fill(number.noun)}{'s' * (parts != [1])}" if number.noun else text

    def _value(self, basis: Basis) -> Any:
        figures, lesson = self.figures[basis], self.lesson
        if number := lesson.number:
            own = {"roofline": number.roofline, "measured": number.measured}.get(basis)
            return figures.get(own or number.value)
        with suppress(UnknownError):
            return [name for name, choice in lesson.choices.items() if figures[choice.when]]
        return None

    @cached_property
    def answers(self) -> tuple[Answer, Answer, Answer]:
        number, card = self.lesson.number, self.rows[0].card
        bound = self.fill(number.roofline_note if number else "if every call ran at its roofline")
        measured = self._value("measured")
        if measured is not None:
            taken = "on another machine" if self.source.kind == "recorded" else "on this machine"
        else:
            taken = "not yet" if self.source.kind == "live" else "nothing was run on this card"
        is_count = number and number.unit == "count"  # which no rate limits
        by_model = card.modelled or is_count
        modelled = "by the cost model" if by_model else "from the measured ceilings"
        return (
            Answer("bound" if is_count else "roofline", self._value("roofline"), bound),
            Answer("predicted", self._value("predicted"), modelled),
            Answer(self.measured, measured, taken),
        )

    def verdict(self, guess: Guess) -> Finding | None:
        """Against the measurement or, where that is missing or only a range, the prediction."""
        _, predicted, answer = self.answers
        number = self.lesson.number
        if answer.value is None or (number and isinstance(answer.value, list)):
            answer = predicted
        if answer.value is None:
            return None
        ratio = None
        if not number or isinstance(guess, str):
            cause = "right" if guess in answer.value else "wrong"
        else:
            ratio = max(guess / answer.value, answer.value / guess)
            cause = "high" if guess > answer.value else "low"
            if ratio <= number.close_ratio:
                cause = "right" if self.shown(guess) == self.shown(answer.value) else "close"
        said = {
            "right": "Your guess is right.",
            "wrong": "That is not what you guessed.",
            "close": "Your guess is close.",
        }.get(cause, f"Your guess is {{ratio}} too {cause}.")
        return Finding(answer.origin, cause).with_detail(
            "The {subject} answer is {answer}. " + said,
            answer=self.shown(answer.value) if number else f"“{self.shown(answer.value)}”",
            ratio=ratio,
        )

    def _finding(self, remark: Remark) -> Finding | None:
        """From the counts if they suffice, else all from measurements, else all predicted."""
        names = [name for _, name, _, _ in Formatter().parse(remark.text) if name]
        origins = {"counts": remark.origin, "measured": self.measured, "predicted": "predicted"}
        for basis, origin in origins.items():
            with suppress(UnknownError):
                figures = self.figures[basis]
                if not figures[remark.when]:
                    return None
                found = Finding("", remark.when, origin=origin)
                return found.with_detail(remark.text, **{name: figures[name] for name in names})
        return None  # it is about a variant that this device cannot run

    def findings(self) -> list[Finding]:
        return [*filter(None, map(self._finding, self.lesson.findings))]

    def paragraphs(self) -> list[str]:
        """The findings in words, with a new paragraph wherever their origin changes."""
        return [words(*alike) for _, alike in groupby(self.findings(), lambda each: each.origin)]

    def arithmetic(self) -> Iterator[str]:
        """Without the lines about a variant that this device cannot run."""
        for line in self.lesson.arithmetic.strip().splitlines():
            with suppress(UnknownError):
                yield self.fill(line)
