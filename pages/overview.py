"""Overview: this device, its ceilings, and every result on one roofline."""

from dataclasses import replace

from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import DTYPE, Param
from perfcore.experiments.sweeps import doublings
from perfcore.findings import words
from perfcore.ui import calibration_offer
from perfcore.ui.charts.roofline import roofline_chart
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.layout import Origin
from perfcore.ui.frame.view import View
from perfcore.ui.overview import ceilings, device, ways_in

INTENSITY = Param(
    "intensity",
    "Intensity",
    64,
    "FLOPs per byte of memory traffic: about 2 for GeLU, N/3 for a square bf16 matmul",
    high=2**20,
    cpu_default=2,
)

QUESTION = "How fast can this device be, and how close has anything come?"
# The catalogue's export is of no one device or calibration.
NO_DEVICE = {"gpu": None, "device": {"name": "the catalogue"}, "calibration": None, "settings": {}}

page = ExperimentPage(CEILINGS, "Overview", QUESTION)
source, controls = page.source, page.controls
available = tuple(dtype for dtype in DTYPE.choices if not source.device.lacks(dtype))
dtype = controls.choice(replace(DTYPE, choices=available, help="The roof to read"))
intensity = controls.number(INTENSITY, doublings(1, 4096))
if page.on_gpu:
    controls.sms()
ways_in.show(source)
calibration_offer.show(source)


def draw(view: View) -> None:
    card = ceilings.card_of(view)
    rows = [
        row
        for name, experiment in EXPERIMENTS.items()
        if experiment.on_roofline
        for row in source.measured_rows(name)
        if row.time_s and "launch" not in row.variant and row.card.sm_count == card.sm_count
    ]
    roof = card.ceilings if card.ceilings and dtype in card.ceilings.peak_flops_per_s else None
    if roof:
        page.headline(ceilings.headline(card, roof, dtype))
    view.chart(roofline_chart(source, card, rows, dtype, intensity), [*rows, *view.rows])
    if roof:
        page.takeaway(words(ceilings.limit(roof, dtype, intensity), bold=True))
    state = device.show_device(source)
    view.reasons()
    device.show_processes(view, state)
    view.table("Ceilings against the datasheet", ceilings.records(card, intensity), folded=True)
    if rows:
        view.results(rows, "Every result so far", folded=True)
    sheets = Origin("datasheet", "Datasheets", lambda: {**page.origin.provenance(), **NO_DEVICE})
    page.table("Every catalogued card", ceilings.catalogue_records, origin=sheets, folded=True)
    if roof:
        page.formulas(ceilings.formulas(roof, dtype, intensity))


page.show(controls.params(), draw)
