"""Judging the timings. docs/method/health.md gives the data behind each threshold."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfcore.health.check import Check, answer, sentence
from perfcore.health.timings import Comparison, Timing, middle

# Shares of a healthy card's speed under which there is a warning, and a fault.
_LIMITS = {"bandwidth": (0.95, 0.90), "compute": (0.95, 0.90), "sustained": (0.90, 0.85)}
_CPU_LIMITS = (0.5, 0.25)  # a CPU's timings swing with whatever else the machine does
_KERNEL_LIMIT = 0.90  # for a single kernel, whose speed also depends on its library's version
_DATASHEET_FLOORS = {"bandwidth": 0.6, "compute": 0.4}  # where no card of the model is recorded
_FADING_LIMIT = 0.90  # the last rounds' speed over the first rounds'
# The same for an unrecorded model at its power cap. A datasheet states the boost clock, which a
# 70 W card holds for no large GEMM, and its speed then depends on the chip and on its heat.
_CAPPED_COMPUTE_FLOOR, _CAPPED_FADING_LIMIT, _CAPPED_PEER_LIMITS = 0.2, 0.75, (0.8, 0.7)

NAMES = {"bandwidth": "Memory bandwidth", "compute": "Compute", "sustained": "Sustained load"}
PEERS = "Against the other ranks"
_REPEAT = "Run the check again. If this repeats, ask for another card."


def _grade(share: float, limits: tuple[float, float]) -> str:
    return "ok" if share >= limits[0] else "warning" if share >= limits[1] else "fault"


def _with_untimed(check: Check, timings: Sequence[Timing]) -> Check:
    """`check`, not judged, if some of `timings` should have a clean time and have none."""
    wanted = [each for each in timings if each.measurement.status != "unsupported"]
    untimed = [each for each in wanted if not each.time_s or each.measurement.contended]
    if not untimed:
        return check
    check = replace(check, status="unknown").with_detail(
        "{untimed} of {wanted} cannot be judged.", untimed=len(untimed), wanted=len(wanted)
    )
    if any(each.measurement.contended for each in untimed):
        return replace(check, cause="contended").with_detail("Another process was computing.")
    return replace(check, cause="untimed").with_detail(
        "No time for {first}: {reason}",
        first=untimed[0].name,
        reason=f"{untimed[0].measurement.reason}".rstrip(".") + ".",
    )


def _rate(card: Comparison, timing: Timing) -> Check:
    """The figures of a ceiling, not yet judged."""
    unit = f"{timing.unit}_per_s"
    known = {"recorded_share": timing.recorded_share, "datasheet_share": timing.datasheet_share}
    of = {"recorded_share": "the recorded card", "datasheet_share": "the datasheet"}
    shares = " and ".join(f"{{{name}}} of {of[name]}" for name in known if known[name])
    dtype = "" if timing.group == "bandwidth" else " in {dtype}"
    check = answer(NAMES[timing.group], "unknown", "", essential=True).with_detail(
        f"{{{unit}}}{dtype}{shares and ', '}{shares}.",
        **{unit: timing.rate_per_s, **known},
        **({"dtype": timing.measurement.variant} if dtype else {}),
    )
    if timing.group == "sustained" and (burst := card.headline("compute")):
        share = (burst.time_s or 0) / (timing.time_s or 1)
        return check.with_detail("That is {burst_share} of its speed in bursts.", burst_share=share)
    return check


def _with_slow(check: Check, opening: str, slow: Sequence[Timing]) -> Check:
    return check.with_detail(
        opening + ": {slow}, at {slow_share}.",
        slow=[each.name.replace(", ", " by ") for each in slow],
        slow_share=[each.recorded_share for each in slow],
    )


def _slow(timings: Sequence[Timing]) -> list[Timing]:
    return [each for each in timings if (each.recorded_share or 1) < _KERNEL_LIMIT]


def _remedy(card: Comparison, group: str) -> str:
    if card.power_cap == "lowered" and group != "bandwidth":
        return "The card ran at its lowered power limit, which may be the whole cause."
    return _REPEAT


def _may_be_capped(card: Comparison) -> bool:
    """Whether its speed may be set by a power cap whose effect no recording shows."""
    return card.reference is None and card.power_cap in ("default", "lowered", "unknown")


def _without_reference(card: Comparison, timing: Timing, check: Check) -> Check:
    capped = timing.group == "compute" and _may_be_capped(card)
    floor = _CAPPED_COMPUTE_FLOOR if capped else _DATASHEET_FLOORS.get(timing.group, 0)
    if (timing.datasheet_share or 1) < floor:
        check = replace(check, status="warning", cause="low", remedy=_remedy(card, timing.group))
        return check.with_detail("That is low for any card.")
    check = replace(check, cause="no_reference")
    if capped and card.sheet and card.power_cap != "unknown":
        check = check.with_detail("The datasheet's peak assumes no power cap.")
    return check.with_detail("There is no recording to compare with.")


def _ceiling(card: Comparison, group: str) -> Check:
    if (timing := card.headline(group)) is None:
        check = answer(NAMES[group], "unknown", "not_run", essential=True)
        check = _with_untimed(check, card.of(group))
        return check if check.detail else check.with_detail("It was not run.")
    check, timings = _rate(card, timing), card.clean(group)
    if group == "sustained" and (early := middle(timings[:3])) and early.time_s and timing.time_s:
        kept = early.time_s / timing.time_s
        limit = _CAPPED_FADING_LIMIT if _may_be_capped(card) else _FADING_LIMIT
        if kept < limit and (timing.recorded_share or 1) >= _LIMITS[group][1]:
            check = replace(check, status="warning", cause="fading", remedy="Check the cooling.")
            return check.with_detail(
                "It lost {faded_share} from the first rounds to the last.", faded_share=1 - kept
            )
    if timing.recorded_share is None:
        return _without_reference(card, timing, check)
    status = _grade(timing.recorded_share, _LIMITS[group])
    if group == "compute" and (slow := _slow([each for each in timings if each is not timing])):
        typical = statistics.median(each.recorded_share or 1 for each in timings)
        status = "fault" if status == "fault" or typical < _LIMITS[group][1] else "warning"
        check = _with_slow(check, "Also slow", slow)
    if status != "ok":
        remedy = _remedy(card, group)
        return replace(check, status=status, cause="slow", remedy=remedy, essential=False)
    check = _with_untimed(replace(check, status="ok", cause="as_recorded"), card.of(group))
    complete = check.status == "ok"
    return replace(check, remedy=None if complete else _REPEAT, essential=not complete)


def _kernels(card: Comparison, group: str, name: str) -> Check:
    """Ours say more about the installation than about the card, so they decide nothing."""
    library, clean = group == "library", card.clean(group)
    if slow := _slow(clean):
        remedy = _remedy(card, group)
        if changes := "; ".join(card.version_changes):
            remedy = f"Versions differ from the recording's, which may be why: {changes}."
        check = answer(name, "warning" if library else "note", "slow", remedy=remedy)
        return _with_slow(check, "Slower than on the recorded card", slow)
    if (check := _with_untimed(answer(name, "ok", ""), card.of(group))).status != "ok":
        failed = any(each.measurement.status == "failed" for each in card.of(group))
        advice = "`perfcore doctor` checks what they need." if failed else None
        return replace(check, remedy=advice, essential=library)
    if shares := [each.recorded_share for each in clean if each.recorded_share]:
        detail = "{ran} ran, at {least_share} of the recorded card's speed or more."
        return answer(name, "ok", "as_recorded", detail, ran=len(shares), least_share=min(shares))
    if clean:
        detail = "{ran} ran, with no recording to compare with."
        return answer(name, "unknown", "no_reference", detail, ran=len(clean))
    return answer(name, "unknown", "not_run", "None was run.")


def _results(card: Comparison) -> Check:
    name = "Correct results"
    if wrong := [each for each in card.timings if each.measurement.status == "wrong_result"]:
        first = next((each for each in wrong if each.group != "ours"), wrong[0])
        return answer(
            name,
            "warning" if first.group == "ours" else "fault",
            "wrong_result",
            "{wrong:result} wrong, such as {first}: {reason}",
            "Do not trust this device's results until a repeat passes.",
            wrong=len(wrong),
            first=first.name,
            reason=first.measurement.reason,
        )
    if timed := sum(bool(each.time_s) for each in card.timings):
        detail = "{timed:output} matched a more precise reference."
        return answer(name, "ok", "correct", detail, timed=timed)
    return answer(name, "unknown", "not_run", "Nothing was run.")


def checks(card: Comparison) -> Iterator[Check]:
    on_gpu = card.evidence.device.is_gpu
    yield from (_ceiling(card, group) for group in NAMES if on_gpu or group != "sustained")
    yield _kernels(card, "library", "PyTorch's kernels")
    if on_gpu:
        yield _kernels(card, "ours", "Triton and CUDA kernels")
    yield _results(card)
    if crashes := card.evidence.crashes:
        reason = sentence("; ".join(crashes))
        yield answer("Crashes", "warning", "crashed", "{reason}", _REPEAT, reason=reason)


def peer_shares(card: Comparison, everyone: Sequence[Comparison]) -> dict[str, float]:
    """Its speed over that of the fastest rank with the same model, wherever another was timed."""
    device, shares = card.evidence.device, {}
    alike = [
        other
        for other in everyone
        if (other.evidence.device.name, other.evidence.device.sm_count)
        == (device.name, device.sm_count)
    ]
    for group in NAMES:
        headlines = [timing for each in alike if (timing := each.headline(group))]
        times_s = [timing.time_s for timing in headlines if timing.time_s]
        if len(times_s) > 1 and (own := card.headline(group)) and own.time_s:
            shares[group] = min(times_s) / own.time_s
    return shares


def _peer_limits(card: Comparison, group: str) -> tuple[float, float]:
    if not card.evidence.device.is_gpu:
        return _CPU_LIMITS
    return _CAPPED_PEER_LIMITS if group != "bandwidth" and _may_be_capped(card) else _LIMITS[group]


def against_peers(card: Comparison, shares: dict[str, float]) -> Check:
    if not shares:
        detail = "No other rank of this model has a timing to compare."
        return answer(PEERS, "unknown", "no_reference", detail)
    grades = {_grade(share, _peer_limits(card, group)) for group, share in shares.items()}
    status = next(status for status in ("fault", "warning", "ok") if status in grades)
    remedy = None if status == "ok" else "A synchronous job runs at the pace of its slowest rank."
    if status == "ok" and not card.evidence.device.is_gpu:
        remedy = f"A CPU's timings swing widely, so only under {_CPU_LIMITS[0]:.0%} is slow."
    listed = ", ".join(f"{NAMES[group].lower()} {{{group}_share}}" for group in shares)
    return answer(PEERS, status, "even" if status == "ok" else "slow", remedy=remedy).with_detail(
        f"Of the fastest rank's speed: {listed}.",
        **{f"{group}_share": share for group, share in shares.items()},
    )
