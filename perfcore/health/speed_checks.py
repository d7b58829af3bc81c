"""Judging the timings. docs/health.md gives the data behind each threshold."""

import statistics
from collections.abc import Iterator, Sequence

from perfcore import units
from perfcore.health.check import Check, sentence
from perfcore.health.lines import Compared, Line, middle

# Shares of a healthy card's speed under which there is a warning, and a fault.
_LIMITS = {"bandwidth": (0.95, 0.90), "compute": (0.95, 0.90), "sustained": (0.90, 0.85)}
_CPU_LIMITS = (0.5, 0.25)  # a CPU's timings swing with whatever else the machine does
_KERNEL_LIMIT = 0.90  # for a single kernel, whose speed also depends on its library's version
_DATASHEET_FLOORS = {"bandwidth": 0.6, "compute": 0.4}  # where no card of the model is recorded
_FADING_LIMIT = 0.90  # the last rounds' speed over the first rounds'

NAMES = {"bandwidth": "Memory bandwidth", "compute": "Compute", "sustained": "Sustained load"}
PEERS = "Against the other ranks"
_REPEAT = "Run the check again. If this repeats, ask for another card."


def _grade(share: float, limits: tuple[float, float]) -> str:
    return "ok" if share >= limits[0] else "warning" if share >= limits[1] else "fault"


def _why_untimed(lines: Sequence[Line]) -> str:
    if any(line.measurement.contended for line in lines):
        return "Another process was computing while it was timed."
    failed = (line for line in lines if line.measurement.status != "unsupported")
    causes = (f"No time for {line.name}: {line.measurement.reason}" for line in failed)
    return sentence(next(causes, "it was not run"))


def _lost(card: Compared, group: str) -> str:
    """What of a group should have a clean time and has none."""
    lines = [line for line in card.of(group) if line.measurement.status != "unsupported"]
    lost = [line for line in lines if not line.time_s or line.measurement.contended]
    return f"{len(lost)} of {len(lines)} cannot be judged. {_why_untimed(lost)}" if lost else ""


def _figures(card: Compared, line: Line) -> str:
    shares = {"the recorded card": line.recorded_share, "the datasheet": line.datasheet_share}
    known = " and ".join(f"{share:.0%} of {what}" for what, share in shares.items() if share)
    dtype = "" if line.group == "bandwidth" else f" in {line.measurement.variant}"
    text = f"{line.speed(line.time_s)}{dtype}{f', {known}' if known else ''}."
    if line.group == "sustained" and (burst := card.headline("compute")):
        text += f" That is {(burst.time_s or 0) / (line.time_s or 1):.0%} of its speed in bursts."
    return text


def _slow(lines: Sequence[Line]) -> str:
    slow = (line for line in lines if (line.recorded_share or 1) < _KERNEL_LIMIT)
    return "; ".join(f"{line.name} at {line.recorded_share:.0%}" for line in slow)


def _ceiling(card: Compared, group: str) -> Check:
    name = NAMES[group]
    if (line := card.headline(group)) is None:
        return Check(name, "unknown", _why_untimed(card.of(group)), essential=True)
    detail, lines = _figures(card, line), card.clean(group)
    if group == "sustained" and (early := middle(lines[:3])) and early.time_s and line.time_s:
        kept = early.time_s / line.time_s
        if kept < _FADING_LIMIT and (line.recorded_share or 1) >= _LIMITS[group][1]:
            detail += f" It lost {1 - kept:.0%} from the first rounds to the last."
            return Check(name, "warning", detail, "Check the cooling.")
    if line.recorded_share is None:
        if (line.datasheet_share or 1) < _DATASHEET_FLOORS.get(group, 0):
            return Check(name, "warning", f"{detail} That is low for any card.", _REPEAT)
        detail += " There is no recording to compare with."
        return Check(name, "unknown", detail, essential=True)
    status = _grade(line.recorded_share, _LIMITS[group])
    if group == "compute" and (slow := _slow([each for each in lines if each is not line])):
        typical = statistics.median(each.recorded_share or 1 for each in lines)
        status = "fault" if status == "fault" or typical < _LIMITS[group][1] else "warning"
        detail += f" Also slow: {slow}."
    if status == "ok" and (lost := _lost(card, group)):
        return Check(name, "unknown", f"{detail} {lost}", _REPEAT, essential=True)
    return Check(name, status, detail, None if status == "ok" else _REPEAT)


def _kernels(card: Compared, group: str, name: str) -> Check:
    """Ours say more about the installation than about the card, so they decide nothing."""
    library = group == "library"
    clean = card.clean(group)
    if slow := _slow(clean):
        changes = "; ".join(card.version_changes)
        remedy = f"Versions differ from the recording's, which may be why: {changes}."
        detail = f"Slower than on the recorded card: {slow}."
        return Check(name, "warning" if library else "note", detail, remedy if changes else _REPEAT)
    if detail := _lost(card, group):
        failed = any(line.measurement.status == "failed" for line in card.of(group))
        advice = "`perfcore doctor` checks what they need." if failed else None
        return Check(name, "unknown", detail, advice, essential=library)
    if shares := [line.recorded_share for line in clean if line.recorded_share]:
        spread = "–".join(dict.fromkeys(f"{100 * each:.0f}" for each in (min(shares), max(shares))))
        return Check(name, "ok", f"{len(shares)} ran at {spread}% of the recorded card's speed.")
    return Check(
        name,
        "unknown",
        f"{len(clean)} ran, with no recording to compare with." if clean else "None was run.",
    )


def _answers(card: Compared) -> Check:
    name = "Correct results"
    if wrong := [line for line in card.lines if line.measurement.status == "wrong_result"]:
        first = next((line for line in wrong if line.group != "ours"), wrong[0])
        detail = f"{units.count(len(wrong), 'result')} wrong, such as {first.name}: "
        return Check(
            name,
            "warning" if first.group == "ours" else "fault",
            detail + str(first.measurement.reason),
            "Do not trust this device's results until a repeat passes.",
        )
    if timed := sum(bool(line.time_s) for line in card.lines):
        return Check(
            name, "ok", f"{units.count(timed, 'output')} matched a more precise reference."
        )
    return Check(name, "unknown", "Nothing was run.")


def checks(card: Compared) -> Iterator[Check]:
    on_gpu = card.evidence.device.is_gpu
    yield from (_ceiling(card, group) for group in NAMES if on_gpu or group != "sustained")
    yield _kernels(card, "library", "PyTorch's kernels")
    if on_gpu:
        yield _kernels(card, "ours", "Triton and CUDA kernels")
    yield _answers(card)
    if crashes := card.evidence.crashes:
        yield Check("Crashes", "warning", sentence("; ".join(crashes)), _REPEAT)


def peer_shares(card: Compared, everyone: Sequence[Compared]) -> dict[str, float]:
    """Its speed over that of the fastest rank with the same model, wherever another was timed."""
    device, shares = card.evidence.device, {}
    alike = [
        other
        for other in everyone
        if (other.evidence.device.name, other.evidence.device.sm_count)
        == (device.name, device.sm_count)
    ]
    for group in NAMES:
        times_s = [line.time_s for each in alike if (line := each.headline(group)) and line.time_s]
        if len(times_s) > 1 and (own := card.headline(group)) and own.time_s:
            shares[group] = min(times_s) / own.time_s
    return shares


def against_peers(card: Compared, shares: dict[str, float]) -> Check:
    if not shares:
        return Check(PEERS, "unknown", "No other rank of this model has a timing to compare.")
    on_gpu = card.evidence.device.is_gpu
    grades = {_grade(shares[each], _LIMITS[each] if on_gpu else _CPU_LIMITS) for each in shares}
    status = next(status for status in ("fault", "warning", "ok") if status in grades)
    listed = ", ".join(f"{NAMES[group].lower()} {share:.0%}" for group, share in shares.items())
    remedy = None if status == "ok" else "A synchronous job runs at the pace of its slowest rank."
    if status == "ok" and not on_gpu:
        remedy = f"A CPU's timings swing widely, so only under {_CPU_LIMITS[0]:.0%} is slow."
    return Check(PEERS, status, f"Of the fastest rank's speed: {listed}.", remedy)
