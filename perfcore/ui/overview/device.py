"""The Overview page's own views: the device's state, its ceilings, and the catalogue."""

from dataclasses import asdict

import streamlit as st

from perfcore import units
from perfcore.costmodel.card import Ceilings
from perfcore.costmodel.roofline import attainable_flops_per_s, ridge_flops_per_byte
from perfcore.dtypes import DTYPE_BYTES
from perfcore.hardware import catalogue, nvml, telemetry
from perfcore.sources import Source
from perfcore.ui.frame.blocks import Card, show_cards, show_formulas
from perfcore.ui.frame.shell import literal
from perfcore.ui.frame.view import View


def show_headline(source: Source, dtype: str) -> None:
    ceilings, sheet = source.card().ceilings, source.sheet
    if ceilings is None or dtype not in ceilings.peak_flops_per_s:
        return
    bandwidth, peak = ceilings.bandwidth_bytes_per_s, ceilings.peak_flops_per_s[dtype]
    notes = ["no datasheet figure"] * 3
    if sheet and ceilings.origin == "datasheet":
        notes = ["not measured"] * 3
    elif sheet:
        sheet_bandwidth, sheet_peak = sheet.bandwidth_bytes_per_s, sheet.peak_flops_per_s[dtype]
        notes = [
            f"{bandwidth / sheet_bandwidth:.0%} of {units.bandwidth(sheet_bandwidth)} on paper",
            f"{peak / sheet_peak:.0%} of {units.rate(sheet_peak)} on paper",
            f"{ridge_flops_per_byte(sheet_peak, sheet_bandwidth):.0f} on paper",
        ]
    origin = ceilings.origin
    cards = {
        f"**Bandwidth**, {origin}": units.bandwidth(bandwidth),
        f"**{dtype} peak**, {origin}": units.rate(peak),
        f"**Ridge**, {origin}": f"{units.number(ridge_flops_per_byte(peak, bandwidth))} FLOP/byte",
        f"**Launch**, {'assumed' if origin == 'datasheet' else origin}": units.duration(
            ceilings.launch_s
        ),
    }
    notes.append(
        f"{units.duration(ceilings.eager_launch_s)} from Python"
        if source.device.is_gpu
        else "per operator"
    )
    show_cards([Card(*card, [note]) for card, note in zip(cards.items(), notes, strict=True)])


def show_limit(ceilings: Ceilings | None, dtype: str, intensity: int) -> None:
    if ceilings is None or dtype not in ceilings.peak_flops_per_s:
        return
    peak, bandwidth = ceilings.peak_flops_per_s[dtype], ceilings.bandwidth_bytes_per_s
    ridge = ridge_flops_per_byte(peak, bandwidth)
    attainable = attainable_flops_per_s(intensity, peak, bandwidth)
    limit, advice = "compute", "Only a faster dtype or fewer FLOPs can speed it up."
    if intensity < ridge:
        limit = "memory"
        advice = (
            f"It needs {units.number(ridge / intensity)}× more work per byte to reach the peak."
        )
    st.markdown(
        f"At {intensity:,} FLOP/byte, {dtype} work is **limited by {limit}** to "
        f"{units.rate(attainable)}. {advice}"
    )
    show_formulas(
        f"attainable = min(peak, intensity · bandwidth)\n"
        f"           = min({units.rate(peak)}, {intensity} · {units.bandwidth(bandwidth)}) "
        f"= {units.rate(attainable)}\n"
        f"ridge      = peak / bandwidth = {units.number(ridge)} FLOP/byte"
    )


def _state_lines(state: telemetry.Telemetry) -> dict[str, str]:
    def shown(value: float | None, unit: str) -> str:
        return "not reported" if value is None else f"{value:,.0f} {unit}"

    def against(value: float | None, limit: float | None, unit: str) -> str:
        return f"{value:,.0f} of {shown(limit, unit)}" if value and limit else shown(value, unit)

    return {
        "SM clock": against(state.sm_clock_mhz, state.max_sm_clock_mhz, "MHz"),
        "Memory clock": shown(state.memory_clock_mhz, "MHz"),
        "Power": against(state.power_w, state.power_limit_w, "W"),
        "Temperature": shown(state.temperature_c, "°C"),
        "Memory in use": units.size(state.memory_used_bytes),
        "Throttled by": "not reported"
        if state.throttle is None
        else ", ".join(state.throttle) or "nothing",
    }


def show_device(source: Source) -> telemetry.Telemetry | None:
    """Identity and, for a live GPU, its state now."""
    device = source.device
    lines = {"Memory": units.size(device.memory_bytes)}
    if device.is_gpu:
        lines["SMs"] = f"{device.sm_count}, sm_{device.capability[0]}{device.capability[1]}"
    if device.l2_bytes:
        lines["L2 cache"] = f"{device.l2_bytes / 2**20:g} MiB"
    state = telemetry.read(device) if source.kind == "live" else None
    if state:
        lines |= _state_lines(state)
        if state.processes is not None:
            lines["Other processes"] = str(sum(not process.ours for process in state.processes))
    lines |= {k: v for k, v in source.versions.items() if k in ("torch", "triton", "driver")}
    names = [device.name]
    if source.kind == "live" and device.is_gpu:  # enough of the UUID to find it in `nvidia-smi -L`
        names.append(f"{device.address}, {units.clipped(device.uuid, 13)}")
    text = "\n".join([*names, "", *(f"{name:16}{value}" for name, value in lines.items())])
    st.container(border=True).text(text)
    if state:
        st.button("Refresh", icon=":material/refresh:", type="tertiary")
    elif source.kind == "live" and device.is_gpu:
        st.caption(
            "Timings work, but clocks, power, throttling and other processes are unknown. "
            + literal(nvml.why_silent(device) or "NVML does not report on this card")
        )
    if device.is_gpu and source.sheet is None:
        st.caption("This card is not in the catalogue, so it has measured ceilings only.")
    if source.sheet and source.sheet.unconfirmed:
        st.caption(f"Unconfirmed in the datasheet entry: {', '.join(source.sheet.unconfirmed)}.")
    return state


def show_processes(view: View, state: telemetry.Telemetry | None) -> None:
    if state and state.processes and not all(process.ours for process in state.processes):
        view.table("Processes on this GPU", [asdict(process) for process in state.processes])
        st.caption("Another process that is computing makes every timing here slower.")


def show_ceilings(view: View) -> None:
    ceilings, sheet = view.source.card().ceilings, view.source.sheet
    attained = ceilings if ceilings and ceilings.origin != "datasheet" else None
    origin = attained.origin if attained else "measured"

    def record(name: str, unit: str, ours: float | None, stated: float | None) -> dict[str, object]:
        scale = {"TFLOP/s": 1e12, "GB/s": 1e9}[unit]
        return {
            "ceiling": name,
            "unit": unit,
            origin: ours and float(f"{ours / scale:.4g}"),
            "datasheet": stated and stated / scale,
            "share": ours / stated if ours and stated else None,
        }

    peaks = attained.peak_flops_per_s if attained else {}
    stated = sheet.peak_flops_per_s if sheet else {}
    bandwidths = (rates.bandwidth_bytes_per_s if rates else None for rates in (attained, sheet))
    records = [record("memory, read plus write", "GB/s", *bandwidths)] + [
        record(f"{dtype} matmul", "TFLOP/s", peaks.get(dtype), stated.get(dtype))
        for dtype in DTYPE_BYTES
        if dtype in peaks or dtype in stated
    ]
    view.table("Ceilings against the datasheet", records)


def show_catalogue(view: View) -> None:
    records = [
        {
            "gpu": sheet.key,
            "sms": sheet.sm_count,
            "bandwidth_bytes_per_s": sheet.bandwidth_bytes_per_s,
        }
        | {f"{dtype}_flops_per_s": sheet.peak_flops_per_s.get(dtype) for dtype in DTYPE_BYTES}
        for sheet in catalogue.catalogue().values()
    ]
    expander = st.expander("Every catalogued card", icon=":material/list:", on_change="rerun")
    if not expander.open:
        return
    with expander:
        view.table("Dense datasheet figures", records)
