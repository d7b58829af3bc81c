"""Judging what NVML and the timer saw around the timings."""

from collections.abc import Iterator
from dataclasses import replace

from perfcore import units
from perfcore.hardware.condition import Condition
from perfcore.health import setting_checks
from perfcore.health.check import Check, answer, sentence
from perfcore.health.evidence import Evidence
from perfcore.health.timings import Comparison

SHARING = "Other processes"
_HEADROOM_C = 5  # below the temperature at which the hardware slows itself
_MOST_LISTED = 5
# For each value of `Comparison.power_cap`, the status and the words.
_POWER_CAP = {
    "default": ("ok", "Only by the power cap, as a healthy card is under full load."),
    "lowered": ("note", "Only by the power cap, which has been lowered."),
    "early": ("warning", "NVML flags the power cap, though the card drew well under its limit."),
    "not_reached": ("ok", "None: the card stayed under its power cap."),
    "unknown": ("unknown", "There is no reading under load."),
}


def _not_reported(name: str) -> Check:
    return answer(name, "unknown", "not_reported", "NVML does not report this for the card.")


def _contention(card: Comparison) -> Check:
    flags = [each.measurement.contended for each in card.timings if each.time_s]
    if any(flags):
        return answer(
            SHARING,
            "unknown",
            "contended",
            "Another process was computing during {shared} of {timed} timings.",
            "Stop it and check again. If it is not yours, the card is being shared.",
            essential=True,
            shared=sum(map(bool, flags)),
            timed=len(flags),
        )
    if False in flags:
        return answer(SHARING, "ok", "alone", "None computed during the timings.")
    if flags and card.evidence.modes.mps:
        detail = "Under MPS, the timer cannot tell whether others were computing."
        return answer(SHARING, "unknown", "mps", detail, essential=True)
    return answer(SHARING, "unknown", "not_run", "Nothing was timed.", essential=True)


def _sharing(card: Comparison) -> Check:
    check, before = _contention(card), card.evidence.state_before
    if not (others := [each for each in (before and before.processes) or () if not each.ours]):
        return check
    return replace(check, status="note" if check.status == "ok" else check.status).with_detail(
        "At the start NVML listed {others}: {processes}.",
        others=len(others),
        processes=[
            f"{each.pid} ({each.name}, {units.size(each.memory_bytes)})"
            for each in others[:_MOST_LISTED]
        ],
    )


def _throttling(card: Comparison) -> Check:
    name = "Throttling"
    if reasons := [reason for reason in card.throttle or () if reason != "power cap"]:
        return answer(
            name,
            "warning" if reasons == ["temperature"] else "fault",
            "throttled",
            "NVML says that the clock was held down by: {reasons}.",
            "That points to the machine's cooling or power supply. Tell whoever runs it.",
            reasons=reasons,
        )
    status, detail = _POWER_CAP[card.power_cap]
    remedy = "That points to its power supply or sensors." if status == "warning" else None
    return answer(name, status, f"power_cap_{card.power_cap}", detail, remedy)


def _power(state: Condition) -> Check:
    name, limit_w, default_w = "Power limit", state.power_limit_w, state.default_power_limit_w
    if not (limit_w and default_w):
        return _not_reported(name)
    check = answer(name, "ok", "not_lowered")
    if state.power_limit_lowered:
        remedy = "Whoever runs the machine can raise it with `nvidia-smi -pl`."
        check = answer(name, "warning", "lowered", remedy=remedy)
    return check.with_detail(
        "{limit_w:.0f} W, and the default is {default_w:.0f} W.",
        limit_w=limit_w,
        default_w=default_w,
    )


def _temperature(evidence: Evidence, state: Condition) -> Check:
    name, limit_c = "Temperature", state.slowdown_temperature_c
    readings_c = [each.state.temperature_c or 0 for each in evidence.rounds if each.state]
    if not (hottest_c := max(readings_c, default=0)):
        return answer(name, "unknown", "not_reported", "There is no reading under load.")
    check = answer(name, "ok", "cool", "Up to {hottest_c} °C under load.", hottest_c=hottest_c)
    if not limit_c:
        return replace(check, status="note", cause="no_limit").with_detail("NVML gives no limit.")
    if hottest_c > limit_c - _HEADROOM_C:
        remedy = "Check the cooling. A longer job will run hotter."
        check = replace(check, status="warning", cause="hot", remedy=remedy)
    return check.with_detail("The hardware slows itself at {limit_c} °C.", limit_c=limit_c)


def _memory_errors(state: Condition) -> Check:
    name = "Memory errors"
    labels = {
        "uncorrected_errors": "uncorrected errors since the driver loaded",
        "corrected_errors": "corrected errors",
        "lifetime_uncorrected_errors": "uncorrected errors in its life",
        "remapped_rows": "remapped rows",
        "retired_pages": "retired pages",
    }
    counts = {field: count for field in labels if (count := getattr(state, field)) is not None}
    if state.remapping_failed:
        detail = "A faulty row could not be remapped."
        check = answer(name, "fault", "remapping_failed", detail, "Ask for another card.")
    elif state.uncorrected_errors:
        remedy = "The card needs a reset. If they return, replace it."
        check = answer(name, "fault", "uncorrected", remedy=remedy)
    elif state.repair_pending:
        detail = "Faulty memory is waiting to be taken out of use."
        remedy = "The card needs a reset, or the machine a reboot."
        check = answer(name, "warning", "repair_pending", detail, remedy)
    elif state.uncorrected_errors is not None:
        check = answer(name, "note" if any(counts.values()) else "ok", "counted")
    elif state.ecc_enabled is False:
        return answer(name, "unknown", "ecc_off", "ECC is off, so none are counted.")
    else:
        return _not_reported(name)
    listed = "; ".join(f"{labels[field]}: {{{field}}}" for field in counts)
    return check.with_detail(listed and sentence(listed), **counts)


def _link(card: Comparison, state: Condition) -> Check:
    name, lanes, most_lanes = "PCIe link", state.pcie_lanes, state.max_pcie_lanes
    generation, newest = state.pcie_generation, state.max_pcie_generation
    if not (lanes and most_lanes and generation and newest):
        return _not_reported(name)
    check = answer(name, "ok", "full").with_detail(
        "Generation {generation} of {newest}, with {lanes} of {most_lanes} lanes.",
        generation=generation,
        newest=newest,
        lanes=lanes,
        most_lanes=most_lanes,
    )
    if (generation, lanes) == (newest, most_lanes):
        return check
    if card.evidence.stopped:
        check = replace(check, status="unknown", cause="idle")
        return check.with_detail("The card may have been idle, which slows it.")
    # Servers give small cards, such as the T4 and L4, half of their lanes by design.
    fewest_lanes = most_lanes if card.reference else most_lanes // 2
    remedy = "Copies to and from the host are slower. Work within the card is not."
    status = "warning" if lanes < fewest_lanes else "note"
    return replace(check, status=status, cause="reduced", remedy=remedy)


def checks(card: Comparison) -> Iterator[Check]:
    evidence, state = card.evidence, card.evidence.condition
    if not evidence.device.is_gpu:
        return
    yield _sharing(card)
    yield _throttling(card)
    if state is None:
        name = "Power limit, temperature, memory errors, link"
        silence = sentence(evidence.nvml_silence or "NVML gave no readings")
        yield answer(name, "unknown", "not_reported", "{reason}", reason=silence)
    else:
        yield from (_power(state), _temperature(evidence, state), _memory_errors(state))
        if not evidence.modes.unified_memory:  # whose card is not behind PCIe
            yield _link(card, state)
        if state.mig_enabled is False:
            yield answer("MIG", "ok", "whole_card", "Off: this is the whole card.")
    yield from setting_checks.card_modes(evidence.modes)
