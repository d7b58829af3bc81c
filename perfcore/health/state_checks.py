"""Judging what NVML and the timer saw around the timings."""

from collections.abc import Iterator

from perfcore import units
from perfcore.hardware.condition import Condition
from perfcore.health.check import Check, sentence
from perfcore.health.evidence import Evidence
from perfcore.health.lines import Compared

SHARING = "Other processes"
_NOT_REPORTED = "NVML does not report this for the card."
_HEADROOM_C = 5  # below the temperature at which the hardware slows itself


def _sharing(card: Compared) -> Check:
    flags = [line.measurement.contended for line in card.lines if line.time_s]
    before = card.evidence.state_before
    others = [each for each in (before and before.processes) or () if not each.ours]
    listed = "; ".join(f"{p.pid} ({p.name}), {units.size(p.memory_bytes)}" for p in others[:5])
    listed = listed and f" At the start NVML listed {len(others)}: {listed}."
    if any(flags):
        shared = sum(map(bool, flags))
        detail = f"Another process was computing during {shared} of {len(flags)} timings.{listed}"
        remedy = "Stop it and check again. If it is not yours, the card is being shared."
        return Check(SHARING, "unknown", detail, remedy, essential=True)
    if False not in flags:
        return Check(SHARING, "unknown", f"Nothing was timed.{listed}", essential=True)
    return Check(SHARING, "note" if others else "ok", f"None computed during the timings.{listed}")


def _throttling(card: Compared) -> Check:
    readings = [each.state.throttle for each in card.evidence.rounds if each.state]
    flags = [*(line.measurement.throttle for line in card.lines), *readings]
    name, seen = "Throttling", {reason for reasons in flags for reason in reasons or ()}
    if all(reasons is None for reasons in flags):
        return Check(name, "unknown", "There is no reading under load.")
    if bad := sorted(seen - {"power cap"}):
        return Check(
            name,
            "warning" if bad == ["temperature"] else "fault",
            f"NVML says that the clock was held down by: {', '.join(bad)}.",
            "That points to the machine's cooling or power supply. Tell whoever runs it.",
        )
    if seen:
        return Check(name, "ok", "Only by the power cap, as a healthy card is under full load.")
    return Check(name, "ok", "NVML flagged none.")


def _power(state: Condition) -> Check:
    name, limit_w, default_w = "Power limit", state.power_limit_w, state.default_power_limit_w
    if not (limit_w and default_w):
        return Check(name, "unknown", _NOT_REPORTED)
    if round(limit_w) < round(default_w):
        detail = f"Lowered to {limit_w:.0f} W from the default of {default_w:.0f} W."
        return Check(
            name, "warning", detail, "Whoever runs the machine can raise it with `nvidia-smi -pl`."
        )
    return Check(name, "ok", f"{limit_w:.0f} W, and the default is {default_w:.0f} W.")


def _temperature(evidence: Evidence, state: Condition) -> Check:
    name, limit_c = "Temperature", state.slowdown_temperature_c
    readings_c = [each.state.temperature_c or 0 for each in evidence.rounds if each.state]
    if not (hottest_c := max(readings_c, default=0)):
        return Check(name, "unknown", "There is no reading under load.")
    if not limit_c:
        return Check(name, "note", f"Up to {hottest_c} °C under load. NVML gives no limit.")
    detail = f"Up to {hottest_c} °C under load. The hardware slows itself at {limit_c} °C."
    if hottest_c > limit_c - _HEADROOM_C:
        return Check(name, "warning", detail, "Check the cooling. A longer job will run hotter.")
    return Check(name, "ok", detail)


def _memory_errors(state: Condition) -> Check:
    name = "Memory errors"
    counts = {
        "uncorrected errors since the driver loaded": state.uncorrected_errors,
        "corrected errors": state.corrected_errors,
        "uncorrected errors in its life": state.lifetime_uncorrected_errors,
        "remapped rows": state.remapped_rows,
        "retired pages": state.retired_pages,
    }
    listed = "; ".join(f"{what}: {n:,}" for what, n in counts.items() if n is not None)
    listed = listed and sentence(listed)
    if state.remapping_failed:
        detail = f"A faulty row could not be remapped. {listed}"
        return Check(name, "fault", detail, "Ask for another card.")
    if state.uncorrected_errors:
        return Check(name, "fault", listed, "The card needs a reset. If they return, replace it.")
    if state.repair_pending:
        detail = f"Faulty memory is waiting to be taken out of use. {listed}"
        return Check(name, "warning", detail, "The card needs a reset, or the machine a reboot.")
    if state.uncorrected_errors is None:
        off = state.ecc_enabled is False
        return Check(name, "unknown", "ECC is off, so none are counted." if off else _NOT_REPORTED)
    return Check(name, "note" if any(counts.values()) else "ok", listed)


def _link(evidence: Evidence, state: Condition) -> Check:
    name, lanes, most_lanes = "PCIe link", state.pcie_lanes, state.max_pcie_lanes
    generation, newest = state.pcie_generation, state.max_pcie_generation
    if not (lanes and most_lanes and generation and newest):
        return Check(name, "unknown", _NOT_REPORTED)
    detail = f"Generation {generation} of {newest}, with {lanes} of {most_lanes} lanes."
    if (generation, lanes) == (newest, most_lanes):
        return Check(name, "ok", detail)
    if evidence.stopped:
        return Check(name, "unknown", f"{detail} The card may have been idle, which slows it.")
    remedy = "Copies to and from the host are slower. Work within the card is not."
    return Check(name, "warning" if lanes < most_lanes else "note", detail, remedy)


def checks(card: Compared) -> Iterator[Check]:
    evidence, state = card.evidence, card.evidence.condition
    if not evidence.device.is_gpu:
        return
    yield _sharing(card)
    yield _throttling(card)
    if state is None:
        silence = evidence.nvml_silence or "NVML gave no readings"
        yield Check("Power limit, temperature, memory errors, link", "unknown", sentence(silence))
        return
    yield from (_power(state), _temperature(evidence, state), _memory_errors(state))
    yield _link(evidence, state)
    if state.mig_enabled:
        detail = (
            "This is a slice of a card. Its power, temperature and errors are the whole card's."
        )
        yield Check("MIG", "note", detail)
    elif state.mig_enabled is not None:
        yield Check("MIG", "ok", "Off: this is the whole card.")
