"""The shape of a lesson's file, and the course that those in `course/` make.

An *expression* is Jinja's, over the names that `figures.py` provides. A *text* names figures in
braces, as a finding does, and may have `code spans`. docs/development.md describes both.
"""

from functools import cache
from pathlib import Path

import msgspec

from perfcore.errors import InputError
from perfcore.experiments import registry
from perfcore.experiments.spec import Experiment
from perfcore.hardware.device import Device
from perfcore.lessons import guesses
from perfcore.results.types import Point

FOLDER = Path(__file__).with_name("course")
Guess = float | str  # a number in base units, or the name of a choice


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Run(_Table, frozen=True):
    """One variant, at the experiment's defaults but for `settings`."""

    variant: str
    label: str  # text
    settings: dict[str, int | str] = {}


class Number(_Table, frozen=True):
    """An answer whose `value` is worked out from rooflines, predictions and measurements in turn.

    Where one of those takes another expression, it has its own. A pair of numbers is a range.
    """

    unit: guesses.Unit
    value: str
    noun: str = ""  # text: what is counted
    roofline: str = ""
    measured: str = ""
    roofline_note: str = "if every call ran at its roofline"
    close_ratio: float = 1.25  # a guess within this factor is close


class Choice(_Table, frozen=True):
    text: str
    when: str  # expression: whether it is right


class Remark(_Table, frozen=True):
    text: str
    when: str = "true"
    origin: str = ""  # where its figures do not tell


class Lesson(_Table, frozen=True):
    title: str
    experiment: str
    intro: str  # these three texts come before the guess
    code: str
    question: str
    runs: dict[str, Run]  # the first one's parameters are figures too
    arithmetic: str
    findings: list[Remark]
    principle: str
    link: str  # a page's file and a query, with figures as Python formats them: the first run
    number: Number | None = None
    choices: dict[str, Choice] = {}
    figures: dict[str, str] = {}  # expressions, which may use those before them
    further: dict[str, str] = {}  # more links, by their labels
    language: str = "python"
    needs_gpu: bool = False
    cpu_settings: dict[str, int | str] = {}  # for every run, where the CPU's defaults do not suit
    memory_along: str = ""  # an axis to chart the runs' peak memory on, in place of their times

    @property
    def declaration(self) -> Experiment:
        return registry.find(self.experiment)

    def read(self, typed: str) -> Guess:
        """An `InputError` holds a hint."""
        if self.number:
            value = guesses.read(typed, self.number.unit)
            return 1 / value if guesses.is_reversed(typed, self.question) else value
        if typed not in self.choices:
            raise InputError("Pick one of the answers first.")
        return typed

    def points(self, device: Device) -> list[Point]:
        """One for each run."""
        resolve, shared = self.declaration.resolve, {} if device.is_gpu else self.cpu_settings
        return [
            Point(self.experiment, resolve(shared | run.settings, device), (run.variant,))
            for run in self.runs.values()
        ]


@cache
def course() -> dict[str, Lesson]:
    """In order, by name: `03-alignment.toml` is the third lesson, and is called `alignment`."""
    return {
        path.stem.partition("-")[2]: msgspec.toml.decode(path.read_bytes(), type=Lesson)
        for path in sorted(FOLDER.glob("*.toml"))
    }
