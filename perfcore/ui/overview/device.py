"""The device's identity and its state now."""

from dataclasses import asdict

import streamlit as st

from perfcore import units
from perfcore.hardware import nvml, telemetry
from perfcore.sources import Source
from perfcore.ui.frame.messages import literal
from perfcore.ui.frame.view import View


def _state_lines(state: telemetry.Telemetry) -> dict[str, str]:
    def shown(value: float | None, unit: str) -> str:
        return "not reported" if value is None else f"{value:,.0f} {unit}"

    def against(value: float | None, limit: float | None, unit: str) -> str:
        return f"{value:,.0f} of {shown(limit, unit)}" if value and limit else shown(value, unit)

    throttle = ["not reported"] if state.throttle is None else state.throttle
    return {
        "SM clock": against(state.sm_clock_mhz, state.max_sm_clock_mhz, "MHz"),
        "Memory clock": shown(state.memory_clock_mhz, "MHz"),
        "Power": against(state.power_w, state.power_limit_w, "W"),
        "Temperature": shown(state.temperature_c, "°C"),
        "Memory in use": units.size(state.memory_used_bytes),
        "Throttled by": ", ".join(throttle) or "nothing",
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
    facts = [*names, *(f"{name} {value}" for name, value in lines.items())]
    with st.container(border=True, horizontal=True, vertical_alignment="center"):
        st.text(" · ".join(facts), width="stretch")
        if state:
            st.button("Refresh", icon=":material/refresh:", type="tertiary")
    if not state and source.kind == "live" and device.is_gpu:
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
        st.caption("Another process that is computing makes every timing here slower.")
        records = [asdict(process) for process in state.processes]
        view.page.table("Processes on this GPU", records, folded=True)
