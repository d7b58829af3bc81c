"""From evidence to verdicts: one for each device, and one for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfcore import units
from perfcore.health import speed_checks, state_checks
from perfcore.health.check import Check, sentence
from perfcore.health.evidence import Evidence
from perfcore.health.lines import Compared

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
    reasons: list[str]

    @property
    def title(self) -> str:
        return TITLES[self.status]


@dataclass(frozen=True)
class Judged:
    card: Compared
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
        lagging = (check for check in self.checks if check.name == speed_checks.PEERS)
        return any(check.status in ("warning", "fault") for check in lagging)


@dataclass(frozen=True)
class Report:
    devices: list[Judged]
    verdict: Verdict
    lost_ranks: dict[int, str]  # those with no evidence at all, and why
    ranks: int | None  # how many there were, under torchrun

    @property
    def slow(self) -> list[Judged]:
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
        return "; ".join(_few([f"rank {rank}: {causes[rank]}" for rank in sorted(causes)])) or None


def _few(items: Sequence[str]) -> list[str]:
    more = len(items) - _MOST_NAMED
    return [*items[:_MOST_NAMED], *([f"And {more} more."] if more > 0 else [])]


def _slowest_first(devices: Sequence[Judged]) -> list[Judged]:
    slow = (each for each in devices if each.is_slow)
    return sorted(slow, key=lambda each: min(each.peer_shares.values()))


def _why_no_reference(card: Compared) -> str:
    found, ranks = card.evidence, "Under torchrun, cards of one model are compared with each other."
    if not found.device.is_gpu:
        cause = f" No GPU was found: {found.why_no_gpu}." if found.why_no_gpu else ""
        return f"This is a CPU, which has no datasheet or recording to be held against.{cause}"
    if card.sheet:
        return f"No healthy {card.sheet.label} has been recorded to hold this one against. {ranks}"
    return (
        f"The catalogue has no card of this name with {found.device.sm_count} SMs, so there is "
        f"neither a datasheet nor a recording to hold it against. {ranks}"
    )


def _verdict(card: Compared, checks: Sequence[Check]) -> Verdict:
    def said(*wanted: Check) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in wanted]

    faults, warnings, unknown = (
        [check for check in checks if check.status == status]
        for status in ("fault", "warning", "unknown")
    )
    stopped = card.evidence.stopped
    doubts = [sentence(f"the check is incomplete, as {stopped}")] if stopped else []
    if faults or warnings:  # company on the card may be the cause, even if it was not caught at it
        company = [c for c in checks if c.name == state_checks.SHARING and c.status != "ok"]
        reasons = said(*faults, *warnings, *(company if card.lines else ())) + doubts
        return Verdict("unsound" if faults else "suspect", reasons)
    gaps = [check for check in unknown if check.essential]
    if any(line.measurement.contended for line in card.lines):
        doubts += [check.detail for check in gaps if check.name == state_checks.SHARING]
    elif card.reference and not stopped:
        doubts += said(*gaps)
    if card.reference is None:
        doubts.append(_why_no_reference(card))
    if doubts:
        return Verdict("cannot_tell", doubts)
    reasons = said(*(check for check in checks if check.name in speed_checks.NAMES.values()))
    if unknown:
        reasons.append(f"Not judged: {'; '.join(check.name for check in unknown)}.")
    return Verdict("sound", reasons)


def _judge(card: Compared, everyone: Sequence[Compared]) -> Judged:
    checks = [*speed_checks.checks(card), *state_checks.checks(card)]
    shares = speed_checks.peer_shares(card, everyone)
    if len(everyone) > 1:
        checks.insert(0, speed_checks.against_peers(card, shares))
    return Judged(card, checks, _verdict(card, checks), shares)


def single(evidence: Evidence) -> Report:
    judged = _judge(Compared(evidence), [])
    return Report([judged], judged.verdict, {}, None)


def merged(found: Sequence[Evidence], lost_ranks: Mapping[int, str]) -> Report:
    """The worst rank decides, and a lost one rules out an all-clear."""
    cards = [Compared(evidence) for evidence in found]
    devices = [_judge(card, cards) for card in cards]
    slow = _slowest_first(devices)
    reasons = _few(
        [f"Rank {e.evidence.rank} is slow ({e.place}). {e.checks[0].detail}" for e in slow]
    )
    reasons += _few([sentence(f"rank {n} has no results: {why}") for n, why in lost_ranks.items()])
    alike: dict[tuple[str, str], list[str]] = {}
    for each in sorted(devices, key=lambda each: list(TITLES).index(each.verdict.status)):
        if not each.is_slow:
            why = "" if each.verdict.status == "sound" else each.verdict.reasons[0]
            alike.setdefault((each.verdict.title, why), []).append(str(each.evidence.rank))
    reasons += _few(
        [
            f"Rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {title.lower()}. {why}".strip()
            for (title, why), ranks in alike.items()
        ]
    )
    if not slow and any(each.peer_shares for each in devices):
        reasons.append("No rank that was timed lags behind the others of its model.")
    statuses = {each.verdict.status for each in devices} | {"cannot_tell" for _ in lost_ranks}
    worst = next(status for status in TITLES if status in statuses)
    return Report(devices, Verdict(worst, reasons), dict(lost_ranks), len(found) + len(lost_ranks))
