"""The lab report: the lessons that were answered, as one HTML file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from perfcore import html_report
from perfcore.lessons.lesson import Guess
from perfcore.lessons.outcome import Outcome
from perfcore.ui.frame.downloads import render_chart
from perfcore.ui.frame.layout import source_label
from perfcore.ui.learn.charts import charts


class Entry(NamedTuple):
    place: int  # in the course
    outcome: Outcome
    typed: str
    note: str

    @property
    def guess(self) -> Guess:
        return self.outcome.lesson.read(self.typed)

    @property
    def origin(self) -> str:
        return source_label(self.outcome.source, self.outcome.origin)

    def doubts(self) -> Iterator[str]:
        """Why a result is missing, or not to be trusted."""
        for label, row in zip(self.outcome.labels, self.outcome.rows, strict=True):
            if row.status != "ok":
                yield f"{label}, {row.status.replace('_', ' ')}: {row.reason}"
            elif row.contended:
                yield f"{label}: another process was computing on the GPU, so this may be too slow."
        yield from self.outcome.source.card().notes

    def pictures(self) -> Iterator[str]:
        """As SVG. They hold the guess as a number, and no text of the reader's."""
        source, params = self.outcome.source, self.outcome.rows[0].case.params
        provenance = source.provenance(self.outcome.lesson.experiment, params)
        provenance["source"] = self.outcome.origin
        for chart in charts(self.outcome, self.guess):
            if not chart.empty:
                yield render_chart(
                    "svg", chart.titled(self.origin), chart.data, provenance
                ).decode()


def document(entries: Sequence[Entry], reader: str, lessons: int) -> str:
    parts = html_report.macros(Path(__file__).with_name("report.html"))
    return str(parts.document(entries, reader, lessons))
