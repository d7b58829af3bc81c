"""What the pages that predict something about a model share: the model, and the card."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.inference.memory import Memory
from perfcore.llm.model import Model
from perfcore.results.export import Provenance, Records
from perfcore.ui.frame.layout import Metric, Origin, Page
from perfcore.ui.frame.messages import literal, show_notices


def parameter_count(count: float) -> str:
    """8.03B, 124M."""
    scale, suffix = next(
        (pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if count >= pair[0] * 0.9995),
        (1, ""),
    )
    return units.number(count / scale) + suffix


def kernel_formula(card: Card, dtypes: Iterable[str]) -> str:
    """How one kernel is priced, with the card's rates."""
    launch_s = card.constants.get("launch_s", card.launch_s)
    bytes_per_s = card.constants.get("dram_bytes_per_s", card.read_bytes_per_s)
    peaks = ", ".join(f"{dtype} {units.rate(card.flops_per_s.get(dtype))}" for dtype in dtypes)
    how = " + its tiles, waves and latency, under sustained load" if card.modelled else ""
    return (
        f"kernel = {units.duration(launch_s)} + max(FLOPs / ({peaks}), bytes / "
        f"{units.bandwidth(bytes_per_s)}){how}"
    )


class Plan:
    """A page of predictions for the source's card. `loaded` is None for a bare parameter count."""

    def __init__(self, page: Page, loaded: LoadedModel | None) -> None:
        self.page, self.controls, self.card = page, page.controls, page.source.card()
        self.loaded = loaded

    @property
    def basis(self) -> str:
        best_case = "" if self.card.modelled else ", which makes them a best case"
        return f"Times come from {self.card.label}{best_case}."

    def context_limit(self, otherwise: int) -> int:
        return (self.loaded and self.loaded.max_context) or otherwise

    def room(self, memory: Memory, batch: int, context: int) -> dict[str, int]:
        longest = memory.largest_context(batch, self.context_limit(MAX_CONTEXT))
        return {
            "largest_batch_at_this_context": memory.largest_batch(context),
            "longest_context_at_this_batch": longest,
        }

    def room_metrics(self, memory: Memory, batch: int, context: int) -> list[Metric]:
        """Each says what is held, as the two do not fit together."""
        largest, longest = self.room(memory, batch, context).values()
        why = "the model's limit" if longest == self.context_limit(MAX_CONTEXT) else "predicted"
        return [
            Metric("**Largest batch**", f"{largest:,}", ["predicted", f"at context {context:,}"]),
            Metric("**Longest context**", f"{longest:,}", [why, f"at batch {batch:,}"]),
        ]

    def layers(self) -> Model:
        """The page ends here for a family that has none."""
        if not (self.loaded and self.loaded.model):
            self._show_model()
            st.info(
                "This family's layers are not described here, so its FLOPs, activations and times "
                "are unknown. The KV cache page shows what could be counted."
            )
            self.controls.stop()
        return self.loaded.model

    def ready(self, cards: int = 1, context: int = 0, kind: str = "predicted") -> None:
        """After the last control: the link, the badge, and the model's line."""
        self.controls.finish()
        name = self.card.device.name
        self.cite(kind, name if cards == 1 else f"{cards:,} × {name}")
        self._show_model()
        if context > (limit := self.context_limit(context)):
            st.warning(f"{context:,} tokens are beyond the model's {limit:,} positions.")

    def cite(self, kind: str, hardware: str, *, on_this_card: bool = True) -> None:
        """Exports of figures that are not this card's carry neither its name nor its rates."""
        other = {"gpu": None, "device": {"name": hardware}, "ceilings": None, "calibration": None}

        def record() -> Provenance:
            return self._provenance() | ({} if on_this_card else other)

        self.page.cite(Origin(kind, f"{kind.capitalize()} for {hardware}", record))

    def headline(self, record: Mapping[str, Any], *metrics: Metric) -> None:
        self.page.headline([metric.of(record) for metric in metrics])

    def table(
        self,
        title: str,
        records: Records | Callable[[], Records],
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        self.page.table(title, records, columns, folded=True, time_unit="ms")

    def _show_model(self) -> None:
        if not (loaded := self.loaded):
            return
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
        show_notices(loaded.notices)

    def _provenance(self) -> dict[str, Any]:
        record = self.page.source.provenance(self.page.name, self.controls.values)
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
