"""The Learn page's frame, and the course in its sidebar."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from perfcore.errors import InputError
from perfcore.lessons.lesson import Guess, course
from perfcore.lessons.outcome import Outcome
from perfcore.sources import Source
from perfcore.ui.frame import widgets
from perfcore.ui.frame.experiment_controls import ExperimentControls
from perfcore.ui.frame.experiment_page import ExperimentPage, source_for
from perfcore.ui.frame.tabs import Tabs, open_tab
from perfcore.ui.learn import notebook, report

_SETTING = "lesson"
_QUESTION = "Read the code, guess, and only then measure."
_LONGEST_NAME = 80
_STYLE = """<style>
.st-key-course button { padding: 0.2rem 0.6rem; min-height: 2rem; }
.st-key-course button, .st-key-course button * { justify-content: start; text-align: left; }
.stElementContainer:has(> [data-testid^=stBidiComponent]) { display: none; }
</style>"""

open_lesson = partial(open_tab, _SETTING)


class LearnPage(ExperimentPage):
    def __init__(self, script: Path) -> None:
        self._script = script
        tabs = Tabs(_SETTING, {name: lesson.title for name, lesson in course().items()})
        self.chosen, self.lesson = tabs.chosen, course()[tabs.chosen]
        self.notebook = notebook.mine()
        needs_gpu = self.lesson.needs_gpu
        super().__init__(self.lesson.declaration, "Learn", _QUESTION, needs_gpu=needs_gpu)
        st.html(_STYLE)
        self.notebook.sync()
        self._show_course()
        self.controls.keep_in_link(_SETTING, tabs.chosen, tabs.first)
        self.controls.finish()

    def _make_controls(self) -> ExperimentControls:
        """Under a name of their own, or a link to a lesson would reset its experiment's page."""
        self.viewers_source = self.source  # no other has stood in for it yet
        return ExperimentControls(replace(self.experiment, name="learn"), self.source.device)

    def sibling(self, name: str) -> Any:
        """Another page. Unlike its path, this can be linked to when this script runs alone."""
        return st.Page(self._script.with_name(f"{name}.py"), default=name == "overview")

    def _source_of(self, name: str) -> Source:
        lesson = course()[name]
        return source_for(lesson.declaration, self.viewers_source, needs_gpu=lesson.needs_gpu)[0]

    def key(self, name: str, what: str = "guess") -> str:
        """A guess holds for one model of card, whether that is live, recorded or predicted."""
        return f"{what} {name} {self._source_of(name).gpu}"

    def guess(self, name: str) -> Guess | None:
        with suppress(InputError):
            return course()[name].read(self.notebook.get(self.key(name)))
        return None

    def text_box(self, key: str, draw: Callable[..., object], label: str, **options: Any) -> None:
        """For an entry of the notebook."""
        text = self.notebook.get(key)
        draw(label, text, **options, **widgets.bound(key, text, partial(self.notebook.put, key)))

    def _answered(self) -> list[str]:
        return [name for name in course() if self.guess(name) is not None]

    def _report(self) -> str:
        """It reads the notebook at the click, which may be what saved a note."""
        entries, get = [], self.notebook.get
        for name in self._answered():
            outcome = Outcome(course()[name], self._source_of(name))
            if not outcome.lacks_ceilings:
                own = get(self.key(name)), get(self.key(name, "note"))
                entries.append(report.Entry([*course()].index(name) + 1, outcome, *own))
        return report.document(entries, get("reader").strip(), len(course()))

    def _show_course(self) -> None:
        answered = self._answered()
        with st.sidebar.container(gap=None, key="course"):
            for place, (name, lesson) in enumerate(course().items(), 1):
                st.button(
                    f"{place}\\. {lesson.title}" + " :green[✓]" * (name in answered),
                    key=f"open {name}",
                    type="secondary" if name == self.chosen else "tertiary",
                    width="stretch",
                    on_click=open_lesson,
                    args=(name,),
                )
        done, total = len(answered), len(course())
        st.sidebar.progress(done / total, f"{done} of {total} answered")
        label = "Your name, for the report"
        self.text_box("reader", st.sidebar.text_input, label, max_chars=_LONGEST_NAME)

        st.sidebar.download_button(
            "Download the lab report",
            self._report,
            "gpu-lab-report.html",
            "text/html",
            on_click="ignore",
            disabled=not done,
            width="stretch",
        )
