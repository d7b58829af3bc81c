"""One number in every format: its bits, and what rounding does to it."""

from perfcore.analysis import number_formats
from perfcore.analysis.number_formats import NUMBER
from perfcore.findings import words
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, RED, Chart
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import one_line_errors
from perfcore.ui.frame.tabs import Tabs

_FIELDS = {"sign": RED, "exponent": GREEN, "fraction": BLUE}
_EXAMPLES = ("0.1", "1e-8", "257", "70000", "1/3")


def _chart(records: list[dict[str, object]]) -> Chart:
    """The formats line up at the point between exponent and fraction."""
    cells = []
    for record in records:
        bits = [(field, bit) for field in _FIELDS for bit in str(record[field])]
        for place, (field, bit) in enumerate(bits, -len(str(record["exponent"]))):
            opacity = 1 if bit == "1" else 0.6
            cells.append(plots.cell(field, place, str(record["format"]), bit, opacity=opacity))
    key = "The exponent sets the range, and the fraction the resolution."
    return plots.grid("Its bits", key, (None, ""), _FIELDS, cells, 320)


@one_line_errors()
def show(title: str, tabs: Tabs) -> None:
    question = "What becomes of a number in each format? It is the same on every device."
    page = Page("formats", title, question, tabs=tabs)
    page.cite(Origin("computed", "Exact arithmetic", page.origin.record))
    text = page.controls.text(NUMBER)
    page.controls.presets({each: {NUMBER.name: each} for each in _EXAMPLES})
    page.controls.finish()
    records = number_formats.records(number_formats.parse(text))
    page.chart(_chart(records))
    page.takeaway(words(*number_formats.outcomes(records)))
    shown = number_formats.as_text(records)
    page.table(
        "Stored value and range", shown, folded=True, complete={"With bits": lambda: records}
    )
