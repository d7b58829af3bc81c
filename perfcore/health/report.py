"""From evidence to verdicts: one for each device, and one for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfcore import units
from perfcore.health import speed_checks, state_checks
from perfcore.health.check import Check, answer
from perfcore.health.evidence import Evidence
from perfcore.health.timings import Comparison

# Worst first.
TITLES = {
    "unsound": "Not sound",
    "suspect": "Suspect",
    "cannot_tell": "Cannot tell",
    "sound": "Sound",
}
_MOST_NAMED = 8


@dataclass(frozen=True)
class Verdict:
    status: str
    grounds: list[Check]  # what decided it, the weightiest first

    @property
    def reasons(self) -> list[str]:
        return [f"{each.subject}{each.subject and ': '}{each.text}" for each in self.grounds]

    @property
    def title(self) -> str:
        return TITLES[self.status]


@dataclass(frozen=True)
class DeviceReport:
    card: Comparison
    checks: list[Check]
    verdict: Verdict
    peer_shares: dict[str, float]

    @property
    def evidence(self) -> Evidence:
        return self.card.evidence

    @property
    def place(self) -> str:
        found = self.evidence
        uuid = f", {found.device.uuid}" if found.device.is_gpu else ""
        return f"{found.device.address} on {found.host}{uuid}"

    @property
    def is_slow(self) -> bool:
        lagging = (check for check in self.checks if check.subject == speed_checks.PEERS)
        return any(check.status in ("warning", "fault") for check in lagging)


@dataclass(frozen=True)
class Report:
    devices: list[DeviceReport]
    verdict: Verdict
    lost_ranks: dict[int, str]  # those with no evidence at all, and why
    ranks: int | None  # how many there were, under torchrun

    @property
    def slow(self) -> list[DeviceReport]:
        return _slowest_first(self.devices)

    @property
    def source(self) -> str:
        return self.devices[0].evidence.source if self.devices else "live"

    @property
    def subject(self) -> str:
        if self.ranks is None:
            return self.devices[0].evidence.device.name
        names = dict.fromkeys(each.evidence.device.name for each in self.devices)
        return ", ".join([f"torchrun job of {units.count(self.ranks, 'rank')}", *names])

    @property
    def origin(self) -> str:
        if not self.devices:
            return ""
        first = self.devices[0].evidence
        if first.source == "recorded":
            return (
                f"Recorded on another machine on {first.created_at}: it says nothing of this one. "
                "It is the reference for its model, so here it is compared with itself."
            )
        took_s = max(each.evidence.took_s or 0 for each in self.devices)
        return f"Measured on {first.created_at[:16].replace('T', ' at ')} UTC, in {took_s:.0f} s."

    @property
    def unfinished(self) -> str | None:
        """Why this is not a whole report, if it is not."""
        causes = dict(self.lost_ranks)
        for each in self.devices:
            if each.evidence.stopped:
                causes[each.evidence.rank or 0] = each.evidence.stopped
        if self.ranks is None:
            return causes.get(0)
        named = [f"rank {rank}: {causes[rank]}" for rank in sorted(causes)[:_MOST_NAMED]]
        more = [f"and {len(causes) - _MOST_NAMED} more"] if len(causes) > _MOST_NAMED else []
        return "; ".join(named + more) or None


def _ground(cause: str, detail: str, **figures: Any) -> Check:
    """A ground for a verdict that is none of the checks."""
    return answer("", "note", cause, detail, **figures)


def _few(grounds: Sequence[Check]) -> list[Check]:
    more = len(grounds) - _MOST_NAMED
    rest = [_ground("more", "And {more} more.", more=more)] if more > 0 else []
    return [*grounds[:_MOST_NAMED], *rest]


def _slowest_first(devices: Sequence[DeviceReport]) -> list[DeviceReport]:
    slow = (each for each in devices if each.is_slow)
    return sorted(slow, key=lambda each: min(each.peer_shares.values()))


def _no_reference(card: Comparison) -> Check:
    found, ranks = card.evidence, "Under torchrun, cards of one model are compared with each other."
    if not found.device.is_gpu:
        detail = "This is a CPU, which has no datasheet or recording to be held against."
        detail += " No GPU can be used: {reason}." if found.why_no_gpu else ""
        return _ground("cpu", detail, reason=found.why_no_gpu)
    if card.sheet:
        detail = "No healthy {model} has been recorded to hold this one against."
        return _ground("no_recording", f"{detail} {ranks}", model=card.sheet.label)
    detail = (
        "The catalogue has no card of this name with {sm_count} SMs, so there is neither a "
        "datasheet nor a recording to hold it against."
    )
    return _ground("no_datasheet", f"{detail} {ranks}", sm_count=found.device.sm_count)


def _verdict(card: Comparison, checks: Sequence[Check]) -> Verdict:
    faults, warnings, unknown = (
        [check for check in checks if check.status == status]
        for status in ("fault", "warning", "unknown")
    )
    stopped, incomplete = card.evidence.stopped, "The check is incomplete, as {reason}."
    doubts = [_ground("incomplete", incomplete, reason=stopped.rstrip("."))] if stopped else []
    sharing = [c for c in checks if c.subject == state_checks.SHARING and c.status != "ok"]
    if faults or warnings:  # company on the card may be the cause, even if it was not caught at it
        grounds = [*faults, *warnings, *(sharing if card.timings else ()), *doubts]
        return Verdict("unsound" if faults else "suspect", grounds)
    if any(timing.measurement.contended for timing in card.timings):
        doubts += sharing
    elif card.reference and not stopped:
        doubts += [check for check in unknown if check.essential]
    if card.reference is None:
        doubts.append(_no_reference(card))
    if doubts:
        return Verdict("cannot_tell", doubts)
    grounds = [check for check in checks if check.subject in speed_checks.NAMES.values()]
    if names := [check.subject for check in unknown]:
        grounds.append(_ground("not_judged", "Not judged: {names}.", names="; ".join(names)))
    return Verdict("sound", grounds)


def _judge(card: Comparison, everyone: Sequence[Comparison]) -> DeviceReport:
    checks = [*speed_checks.checks(card), *state_checks.checks(card)]
    shares = speed_checks.peer_shares(card, everyone)
    if len(everyone) > 1:
        checks.insert(0, speed_checks.against_peers(card, shares))
    return DeviceReport(card, checks, _verdict(card, checks), shares)


def single(evidence: Evidence) -> Report:
    judged = _judge(Comparison(evidence), [])
    return Report([judged], judged.verdict, {}, None)


def _slow_rank(device: DeviceReport) -> Check:
    peers, rank = device.checks[0], device.evidence.rank
    ground = _ground("slow_rank", "Rank {rank:d} is slow ({place}).", rank=rank, place=device.place)
    return ground.with_detail(peers.detail, **peers.figures)


def _other_ranks(devices: Sequence[DeviceReport]) -> list[Check]:
    """Ranks with the same verdict for the same reason share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for each in sorted(devices, key=lambda each: list(TITLES).index(each.verdict.status)):
        why = "" if each.verdict.status == "sound" else f" {each.verdict.reasons[0]}"
        alike.setdefault((each.verdict.status, why), []).append(str(each.evidence.rank))
    return [
        _ground(
            status,
            f"Rank{'s' * (len(ranks) > 1)} {{ranks}}: {TITLES[status].lower()}.{{reason}}",
            ranks=ranks,
            reason=why,
        )
        for (status, why), ranks in alike.items()
    ]


def merged(found: Sequence[Evidence], lost_ranks: Mapping[int, str]) -> Report:
    """The worst rank decides, and one without results rules out an all-clear."""
    cards = [Comparison(evidence) for evidence in found]
    devices = [_judge(card, cards) for card in cards]
    slow = _slowest_first(devices)
    missing = [
        _ground("no_results", "Rank {rank:d} has no results: {reason}.", rank=rank, reason=why)
        for rank, why in lost_ranks.items()
    ]
    grounds = _few(list(map(_slow_rank, slow))) + _few(missing)
    grounds += _few(_other_ranks([each for each in devices if not each.is_slow]))
    if not slow and any(each.peer_shares for each in devices):
        grounds.append(_ground("even", "No rank that was timed lags behind others of its model."))
    statuses = {each.verdict.status for each in devices} | {"cannot_tell" for _ in lost_ranks}
    worst = next(status for status in TITLES if status in statuses)
    return Report(devices, Verdict(worst, grounds), dict(lost_ranks), len(found) + len(lost_ranks))
