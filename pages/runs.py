"""Runs: what has been measured, and any run against another."""

from perfcore.experiments.fractional import Fractional
from perfcore.results.compare import DEFAULT_THRESHOLD
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import one_line_errors
from perfcore.ui.frame.source_picker import show_store_faults
from perfcore.ui.runs import cache, comparison_view, run_list
from perfcore.ui.runs.shelf import Shelf

THRESHOLD = Fractional(
    "threshold",
    "Threshold (%)",
    100 * DEFAULT_THRESHOLD,
    "How much slower a case may be before it counts as a regression",
    high=1000,
    low=0,
)

QUESTION = "What changed between two runs, and is it more than noise?"

page = Page("runs", "Runs", QUESTION, has_source=False)
with one_line_errors():
    controls, shelf = page.controls, Shelf()
    show_store_faults(shelf.problem)
    with page.actions.container(horizontal_alignment="right"):
        view = controls.tabs("view", {"compare": "Compare", "list": "All runs"})
    a, b = shelf.choose(controls)
    shelf.uploader(controls)
    if view == "compare":
        (threshold_percent,) = controls.numbers(THRESHOLD)
        compared = cache.compared(shelf, a, b)
        judged = compared.judged(threshold_percent / 100)
        overlay = comparison_view.choose_overlay(compared, judged.comparison, controls)
        controls.finish()
        comparison_view.show(page, compared, judged, overlay)
    else:
        controls.finish()
        page.cite(Origin("history", "History"))
        run_list.show(shelf, controls)
