"""One warp's reads, and the sectors that they bring in."""

from perfcore.costmodel.counts.access import SECTOR_BYTES
from perfcore.experiments.coalescing import ELEMENT_BYTES, stride, warp_sectors
from perfcore.kernels._thread_shapes import WARP
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, ORANGE
from perfcore.ui.frame.view import View

_WORDS = SECTOR_BYTES // ELEMENT_BYTES
_COLOURS = {"read by a thread": BLUE, "moved and unused": ORANGE}


def show(view: View) -> None:
    case = view.focus[-1].case  # the strided variant, where it is chosen
    threads = {thread * stride(case): str(thread) for thread in range(WARP)}
    cells = [
        plots.cell(
            [*_COLOURS][(element := sector * _WORDS + word) not in threads],
            sector,
            word,
            threads.get(element, ""),
            f"address {element * ELEMENT_BYTES}",
            opacity=1.0 if element in threads else 0.35,
        )
        for sector in sorted({element // _WORDS for element in threads})
        for word in range(_WORDS)
    ]
    key = f"Numbers: its {WARP} threads. Each of the {warp_sectors(case)} columns moves whole."
    title = f"One warp's read, with a stride of {stride(case)}"
    axes = (f"Sector of {SECTOR_BYTES} B, by address", "Element in it")
    view.chart(plots.grid(title, key, axes, _COLOURS, cells, origin="From the addresses alone"))
