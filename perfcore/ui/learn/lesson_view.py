"""One lesson: its code and question, and only after the guess, anything that was timed."""

from functools import partial

import streamlit as st

from perfcore.errors import InputError
from perfcore.hardware import catalogue
from perfcore.lessons import guesses
from perfcore.lessons.lesson import Guess, course
from perfcore.lessons.outcome import Outcome
from perfcore.ui import why
from perfcore.ui.frame import source_picker
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.view import View
from perfcore.ui.learn.charts import charts
from perfcore.ui.learn.notebook import LONGEST_NOTE
from perfcore.ui.learn.page import LearnPage, open_lesson

_RECORDING = f"recorded-{catalogue.DEFAULT_GPU}"
_MEANINGS = (
    "From the work's size and the device's limits alone",
    "What the cost model expects of this code on this device",
    "From running the code",
)


def _offer_recording() -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption("This lesson times the CPU. To see a GPU's figures:", width="content")
        label = f"Use the recorded {catalogue.by_key(catalogue.DEFAULT_GPU).label}"
        st.button(label, size="small", on_click=source_picker.choose, args=(_RECORDING,))


def _ask(page: LearnPage, outcome: Outcome) -> None:
    lesson, key = page.lesson, page.key(page.chosen)
    hints = st.session_state.setdefault("hints", {})
    if key not in st.session_state:  # the box was left, and is empty again
        hints.pop(key, None)

    def submit() -> None:
        typed = (st.session_state[key] or "").strip()
        try:
            lesson.read(typed)
        except InputError as hint:
            hints[key] = str(hint)
        else:
            hints.pop(key, None)
            page.notebook.put(key, typed)

    with st.form(f"ask {key}", border=False):
        if number := lesson.number:
            label = f"Your guess, {guesses.HOW[number.unit]}"
            st.text_input(label, key=key, autocomplete="off", width=340)
        else:
            texts = {name: outcome.shown(name) for name in lesson.choices}
            st.radio("Your guess", texts, None, texts.__getitem__, key)
        action = {"live": "Measure", "recorded": "Show the recording"}.get(page.source.kind)
        st.form_submit_button(action or "Show the prediction", type="primary", on_click=submit)
    if key in hints:
        st.warning(hints[key])


def _show_links(page: LearnPage, outcome: Outcome) -> None:
    stands_in = page.source is not page.viewers_source
    source = {"source": f"{page.source.kind}-{page.source.gpu}"} if stands_in else {}
    links = {"**Open the full page at these settings**": page.lesson.link, **page.lesson.further}
    with st.container(horizontal=True, gap="small"):
        for label, text in links.items():
            file, settings = outcome.link(text)
            settings |= source or source_picker.source_setting()
            st.page_link(page.sibling(file), label=f":blue[{label} →]", query_params=settings)


def _show_results(page: LearnPage, guess: Guess, view: View) -> None:
    outcome = Outcome(page.lesson, page.source)
    answers = zip(outcome.answers, _MEANINGS, strict=True)
    page.headline(
        [
            Metric("**Your guess**", outcome.shown(guess)),
            *(
                Metric(f"**{origin.capitalize()}**", outcome.shown(value), [note], meaning)
                for (origin, value, note), meaning in answers
            ),
        ]
    )
    is_running = bool(view.jobs and view.jobs.running)
    if is_running and outcome.answers[-1].value is None:
        st.info("Measuring…")
    elif verdict := outcome.verdict(guess):
        (st.success if verdict.cause in ("right", "close") else st.info)(verdict.text)
    if not is_running and any(row.needs_timing for row in view.rows):
        st.caption(
            "Some calls are not measured yet. **Measure more**, beside the title, runs them."
        )
    drawn = charts(outcome, guess)
    for chart, column in zip(drawn, st.columns(len(drawn)), strict=True):
        with column:
            view.chart(chart)
    page.takeaway(*outcome.paragraphs())
    view.reasons()
    with st.container(border=True, gap="xsmall"):
        st.markdown("**The arithmetic**")
        st.text("\n".join(outcome.arithmetic()))
    st.markdown(f"**Remember.** {outcome.fill(page.lesson.principle)}")
    _show_links(page, outcome)
    view.section(f"Where the time goes ({outcome.labels[0]})", why.show, view)
    view.results(folded=True)


def _show_next_steps(page: LearnPage) -> None:
    note = page.key(page.chosen, "note")
    label = "Your notes, for the report"
    page.text_box(note, st.text_area, label, max_chars=LONGEST_NOTE, height="content")
    names = [*course()]
    later = names[names.index(page.chosen) + 1 :]
    with st.container(horizontal=True, vertical_alignment="center"):
        if later:
            label = f"Next: {course()[later[0]].title}"
            st.button(label, key="next", type="primary", on_click=open_lesson, args=(later[0],))
        st.button("Try again", on_click=page.notebook.put, args=(page.key(page.chosen), ""))
        if not later:
            st.caption("That was the last lesson. The lab report is in the sidebar.")


def show(page: LearnPage) -> None:
    lesson, source = page.lesson, page.source
    with st.container():  # always there, so that the offer moves no widget
        if not page.on_gpu:
            _offer_recording()
    st.header(f"{[*course()].index(page.chosen) + 1}\\. {lesson.title}", anchor=False)
    outcome, guess = Outcome(lesson, source), page.guess(page.chosen)
    if outcome.lacks_ceilings:
        st.info("The lessons start from this device's peak rates, which are measured first.")
        page.show_points([source.ceilings_point()], View.reasons)
        return
    st.markdown(outcome.fill(lesson.intro))
    st.code(outcome.fill(lesson.code), lesson.language, wrap_lines=True)
    st.subheader(outcome.fill(lesson.question), anchor=False)
    if guess is None:
        _ask(page, outcome)
    else:
        page.show_points(outcome.points, partial(_show_results, page, guess))
        _show_next_steps(page)
