"""The frame for a page that predicts something about a model.

    plan = Planning("training", "Training", "What does a step need?")  # heading, source
    loaded = plan.pick_model()      # a LoadedModel; ends the page while there is none
    model = plan.layers()           # its Model; ends the page for a family that has none
    batch = plan.controls.number(Param("batch", ...), doublings(1, 512))
    plan.ready()                    # after the last control: the URL, the model's line and notices

    plan.device, plan.sheet, plan.ceilings, plan.capacity_bytes, plan.peak_flops_per_s("bf16")
    plan.chart(chart); plan.table("Title", records); plan.formulas(lines)

Setting names that start with "model" belong to the picker. Wrap calls that can raise an
`InputError` in `shell.one_line_errors()`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import streamlit as st

from perfcore import sources, units
from perfcore.analysis.rows import capacity_bytes
from perfcore.costmodel.card import Card
from perfcore.costmodel.roofline import Ceilings
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.hardware.catalogue import DEFAULT_GPU, usual_link_gb_per_s
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.model import Model
from perfcore.results.export import Provenance, Records
from perfcore.ui import model_picker
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import blocks, tables
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.shell import literal, one_line_errors, open_page, show_heading

_PLAIN = "this card's measured ceilings alone, which makes them a best case"


def parameter_count(count: float) -> str:
    """8.03B, 124M."""
    scale, suffix = next(
        (pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if count >= pair[0] * 0.9995),
        (1, ""),
    )
    return units.number(count / scale) + suffix


def fit_verdict(needed: float, available: float) -> str:
    """A clause that goes on to name what is available: "**fits**, in 40% of"."""
    share = needed / available
    if share <= 1:
        return f"**fits**, in {units.percent(share)} of"
    amount = f"{units.percent(share)} of" if share < 2 else f"{units.number(share)} times"
    return f"**does not fit**: it needs {amount}"


def kernel_formula(ceilings: Ceilings, card: Card | None, dtypes: Iterable[str]) -> str:
    """How one kernel is priced, with the card's rates."""
    launch_s, bytes_per_s, how = ceilings.launch_s, ceilings.bandwidth_bytes_per_s, ""
    rates = {dtype: ceilings.peak_flops_per_s.get(dtype) for dtype in dtypes}
    if card:
        known, how = card.constants, " + its tiles, waves and latency, under sustained load"
        launch_s, bytes_per_s = known["launch_s"], known["dram_bytes_per_s"]
        rates = {dtype: known.get(f"{dtype}_flops_per_s") for dtype in rates}
    peaks = ", ".join(f"{dtype} {units.rate(rate)}" for dtype, rate in rates.items())
    return (
        f"kernel = {units.duration(launch_s)} + max(FLOPs / ({peaks}), bytes / "
        f"{units.bandwidth(bytes_per_s)}){how}"
    )


class Plan:
    """Predictions for one card, and the blocks that show them. `Planning` adds the heading."""

    def __init__(self, name: str, source: sources.Source, controls: Controls | None = None) -> None:
        self.stand_in = ""  # why the card is not the source's own device
        if not source.device.is_gpu:
            self.stand_in = "The source is a CPU, so a catalogued card stands in"
        elif source.ceilings() is None:
            self.stand_in = "This GPU is neither catalogued nor measured, so another stands in"
        self.source = sources.predicted(DEFAULT_GPU) if self.stand_in else source
        ceilings = self.source.ceilings()
        assert ceilings is not None, "a catalogued card has at least its datasheet's"
        self.device, self.ceilings = self.source.device, ceilings
        self.sheet = self.source.sheet  # None for a measured card that is not in the catalogue
        self.capacity_bytes = capacity_bytes(self.device)  # less the CUDA context
        self.label = f"Predicted for {self.device.name}"
        self.kind = "predicted"  # or "simulated", as exports say
        basis = self.source.basis()
        self.card, self._notes = basis.card, basis.notes
        self.rates = basis.label if basis.card else _PLAIN  # for a sentence: "from {rates}"
        self.controls = controls or Controls(name, self.device)
        self._name = name
        self.loaded: LoadedModel | None = None

    @property
    def note(self) -> str:
        hint = f" {self.stand_in}: pick one under Source." if self.stand_in else ""
        return " ".join([f"Numbers are predicted unless marked.{hint}", *map(literal, self._notes)])

    @property
    def link(self) -> Param:
        """The setting for the bandwidth between cards, which starts from this card's usual one."""
        meaning = "What one card can send to the next, on the slowest link of the ring"
        usual = usual_link_gb_per_s(self.sheet)
        return Param("link_gb_per_s", "Link, GB/s one way", usual, meaning, 100_000)

    @property
    def half_dtype(self) -> str:
        return "fp16" if self.device.lacks("bf16") else "bf16"

    def peak_flops_per_s(self, dtype: str) -> float:
        """The dense datasheet peak or, for a card without a datasheet, the measured one."""
        peaks = self.sheet.peak_flops_per_s if self.sheet else self.ceilings.peak_flops_per_s
        if dtype not in peaks:
            raise InputError(self.device.lacks(dtype) or f"no {dtype} rate is known for this card")
        return peaks[dtype]

    def pick_model(self, default: str = model_picker.DEFAULT_PRESET) -> LoadedModel:
        self.loaded = model_picker.pick_model(self.controls, default)
        assert self.loaded is not None, "only a page's own choice gives None"
        return self.loaded

    def layers(self) -> Model:
        assert self.loaded is not None, "pick a model first"
        if self.loaded.model is None:
            self.show_model()
            st.info(
                "This family's layers are not described here, so its FLOPs, activations and times "
                "are unknown. The KV cache page shows what could be counted."
            )
            self.controls.stop()
        return self.loaded.model

    def ready(self) -> None:
        self.controls.finish()
        if self.loaded:
            self.show_model()

    def show_model(self) -> None:
        assert self.loaded is not None, "pick a model first"
        loaded = self.loaded
        facts = [f"{parameter_count(loaded.parameters)} parameters"]
        if loaded.active_parameters and loaded.active_parameters != loaded.parameters:
            facts.append(f"{parameter_count(loaded.active_parameters)} active")
        if loaded.model:
            facts.append(units.count(len(loaded.model.layers), "layer"))
        exactness = "" if loaded.exact else " :orange-badge[inexact count]"
        st.markdown(
            f"{literal(loaded.name)}, of the family {literal(loaded.family)}: "
            f"{', '.join(facts)}.{exactness}"
        )
        if loaded.notices:
            with st.container(key="notices-model"):
                st.text(" ".join(loaded.notices))

    def provenance(self) -> Provenance:
        record = self.source.provenance(self._name, self.controls.values)
        record["source"] = self.kind
        if loaded := self.loaded:
            # Only JSON carries the model's own record, so the settings name one that is no preset.
            if record["settings"].get("model") != loaded.name:
                record["settings"] |= {"model_name": loaded.name, "model_type": loaded.family}
            record["model"] = {
                "name": loaded.name,
                "model_type": loaded.family,
                "parameters": loaded.parameters,
                "exact": loaded.exact,
                "notices": list(loaded.notices),
            }
        return record

    def chart(self, chart: Chart) -> None:
        blocks.show_chart(chart, self.label, self.provenance)

    def table(self, title: str, records: Records, columns: Mapping[str, Any] | None = None) -> None:
        """Columns are converted by their suffix, as in `tables.frame`. Exports keep base units."""
        sizes_bytes = [v or 0 for r in records for name, v in r.items() if name.endswith("_bytes")]
        shown = tables.frame(records, "ms", "GB" if max(sizes_bytes, default=0) > 1e10 else "MB")
        blocks.show_table(title, shown, lambda: records, self.provenance, columns)

    def formulas(self, lines: Iterable[str]) -> None:
        blocks.show_formulas("\n".join(lines))


class Planning(Plan):
    @one_line_errors()
    def __init__(self, name: str, title: str, question: str) -> None:
        super().__init__(name, open_page())
        show_heading(st.container(key="heading"), title, self.label, "gray")
        st.caption(f"{question} {self.note}")
