"""Where a pass spends its time, and each kind of kernel on the roofline."""

from typing import Any

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.ui.charts import plots
from perfcore.ui.charts.roofline import Roof, roofline, share_size
from perfcore.ui.charts.style import BLUE, ORANGE, Chart
from perfcore.ui.inference import setup, summary
from perfcore.ui.model_plan import Plan

_PHASES = {"decode": BLUE, "prefill": ORANGE}
_PHASE = Param("phase", "Phase", "decode", "The pass whose time is split", choices=(*_PHASES,))
_MOST_BARS = 9


def _records(deployment: Deployment, timed: PassTime) -> list[dict[str, Any]]:
    """The longest first."""
    records: list[dict[str, Any]] = []
    for step in timed.cost.kernels:
        prediction = deployment.predict(step)
        records.append(
            {
                "phase": timed.forward.phase,
                "kernel": step.name,
                "launches": step.count,
                "predicted_s": prediction.time_s,
                "share": prediction.time_s / timed.time_s,
                "limit": prediction.limit,
                "intensity_flops_per_byte": step.flops / step.traffic_bytes,
                "rate_flops_per_s": step.count * step.flops / prediction.time_s,
                "moved_bytes": step.count * step.traffic_bytes,
                "unit": step.unit if step.flops else None,
            }
        )
    return sorted(records, key=lambda record: -record["predicted_s"])


def _roofline(deployment: Deployment, records: list[dict[str, Any]]) -> Chart:
    marks, labels = [], {}
    for record in (record for record in records if record["unit"]):
        phase, name = record["phase"], record["kernel"]
        at = record["intensity_flops_per_byte"], record["rate_flops_per_s"]
        tip = f"{name}: {units.duration(record['predicted_s'])}, limited by {record['limit']}"
        marks.append(plots.point(phase, *at, tip, "ring", size=share_size(record["share"])))
        # In each phase, the longest attention and the longest of the rest are named.
        attends = name.partition(",")[0] == "attention"
        if (phase, attends) not in labels:
            labels[phase, attends] = plots.label(*at, name, phase, "left" if attends else "below")
    top = deployment.card.sheet or deployment.card.ceilings
    assert top is not None, "a card that has predictions has one or the other"
    peaks = {r["unit"]: top.peak_flops_per_s[r["unit"]] for r in records if r["unit"]}
    name = "dense datasheet" if deployment.card.sheet else "measured ceilings"
    roofs, key = [Roof(name, peaks, top.bandwidth_bytes_per_s)], "Rings: kernels, sized by time."
    return roofline("Kernels on the roofline", key, roofs, _PHASES, [*marks, *labels.values()])


def _time_chart(deployment: Deployment, timed: PassTime) -> Chart:
    kernels = sorted(timed.cost.kernels, key=lambda step: -deployment.predict(step).time_s)
    shown = kernels if len(kernels) <= _MOST_BARS else kernels[: _MOST_BARS - 1]
    split_s = {step.name: deployment.predict(step).parts_s for step in shown}
    if rest := kernels[len(shown) :]:
        split_s[f"{len(rest)} others"] = deployment.predict(*rest).parts_s
    if timed.link_s:
        split_s["collectives"] = {"link": timed.link_s}

    def share(time_s: float) -> str:
        return units.percent(time_s / timed.time_s)

    shares = ", ".join(
        f"{part} {share(time_s)}" for part, time_s in timed.parts_s.items() if time_s
    )
    title, key = f"Time in {timed.forward.phase}", f"Over all layers: {shares}."
    return plots.stacked_bars(
        title, key, plots.SECONDS, plots.PART_COLOURS, split_s.items(), 18, total_text=share
    )


def show(plan: Plan) -> None:
    served, page = setup.choose_batch(plan), plan.page
    phase, deployment = plan.controls.choice(_PHASE), served.deployment
    summary.open_view(plan, served)
    page.chart(_time_chart(deployment, served.phase(phase)))
    summary.show_limits(plan, served)
    records = [record for name in _PHASES for record in _records(deployment, served.phase(name))]
    page.section("Kernels on the roofline", lambda: page.chart(_roofline(deployment, records)))
    plan.table("Predictions by kernel", records)
    summary.show_details(plan, served)
