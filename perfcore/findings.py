"""A finding is data, and this is the one place that puts findings into words.

A rule states its numbers as figures, whose names end in their unit. They are formatted by that
unit, as the tables format them, so a sentence cannot round or scale a number in a way of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import Any, Self

from perfcore import units

# The causes that limit a time or a size. Each completes "SUBJECT is ...".
LIMITS = {
    "compute": "compute-bound",
    "memory": "memory-bound",
    "launch": "limited by launch overhead",
    "host": "host-bound",
    "link": "communication-bound",
    "alignment": "limited by misaligned rows",
    "partial wave": "limited by wave quantization",
    "tile padding": "limited by tile quantization",
    "power": "limited by the power cap",
    "capacity": "too large for the device's memory",
}


@dataclass(frozen=True)
class Finding:
    subject: str  # what it is about: a variant, a phase, a step, a run
    cause: str  # one of LIMITS, which then opens the sentence, or any other kind of finding
    share: float | None = None  # of the subject's time, or of its memory, that the cause takes
    detail: str = ""  # sentences, with {subject} and {the name of a figure} in them
    figures: Mapping[str, Any] = field(default_factory=dict)
    change: str = ""  # what to do about it, as an imperative, which may also name figures
    before_s: float | None = None  # the time without the change
    after_s: float | None = None  # and the time predicted with it
    origin: str = ""  # measured, recorded or predicted, where the words should say which

    def with_detail(self, detail: str, /, **figures: Any) -> Self:
        """One more sentence. `{kernels:kernel}` counts, and `{ratio:.1e}` is Python's format."""
        text = f"{self.detail} {detail}".strip()
        return replace(self, detail=text, figures={**self.figures, **figures})

    def with_change(
        self,
        change: str,
        before_s: float | None = None,
        after_s: float | None = None,
        /,
        **figures: Any,
    ) -> Self:
        known = {**self.figures, **figures}
        return replace(self, change=change, before_s=before_s, after_s=after_s, figures=known)

    @property
    def gain_s(self) -> float | None:
        return self.before_s - self.after_s if self.before_s and self.after_s else None

    @property
    def speedup(self) -> float | None:
        return self.before_s / self.after_s if self.before_s and self.after_s else None

    @property
    def text(self) -> str:
        return words(self)


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if names[1:] else "".join(names)


def filled(template: str, figures: Mapping[str, Any], subject: str = "") -> str:
    """With each {name} formatted by its unit."""
    parts = []
    for text, name, spec, _ in Formatter().parse(template):
        parts.append(text)
        if name:
            parts.append(subject if name == "subject" else _figure(name, figures[name], spec))
    return "".join(parts)


def _figure(name: str, value: Any, spec: str | None) -> str:
    if isinstance(value, list | tuple):
        return listed([_figure(name, each, None) for each in value], spec or "and")
    if spec and len(spec) > 1 and spec[0].isalpha():
        return units.count(value, *spec.split("|"))
    return format(value, spec) if spec else units.by_name(name, value)


def _advice(finding: Finding, subject: str) -> str:
    change = filled(finding.change, finding.figures, subject)
    if speedup := finding.speedup:
        times = f"from {units.duration(finding.before_s)} to {units.duration(finding.after_s)}"
        change += f": predicted {faster(speedup)}, {times}"
    return change and f"{change[0].upper()}{change[1:]}."


def faster(speedup: float) -> str:
    return (
        f"{units.times(speedup)} faster" if speedup >= 1 else f"{units.times(1 / speedup)} slower"
    )


def _sentences(finding: Finding, subjects: Sequence[str], bold: bool) -> str:
    subject, lead = listed(subjects), ""
    if limit := LIMITS.get(finding.cause):
        verb = "should be" if finding.origin == "predicted" else "are" if subjects[1:] else "is"
        share = "" if finding.share is None else f" ({units.percent(finding.share)} of its time)"
        mark = "**" * bold
        lead = f"{mark}{subject} {verb} {limit}{mark}{share}."
    detail = filled(finding.detail, finding.figures, subject)
    return " ".join(filter(None, (lead, detail, _advice(finding, subject))))


def words(*findings: Finding | None, bold: bool = False) -> str:
    """One paragraph, in which each origin is named once. `bold` marks limits up as Markdown."""
    parts, origin = [], ""
    for finding in filter(None, findings):
        text = _sentences(finding, [finding.subject], bold)
        if finding.cause not in LIMITS and finding.origin not in ("", origin):
            origin = finding.origin
            text = f"{origin[0].upper()}{origin[1:]}: {text}"
        parts.append(text)
    return " ".join(filter(None, parts))


def merged_words(findings: Iterable[Finding], *, bold: bool = False) -> list[str]:
    """A line for each finding, where those that differ only in their subject share one."""
    alike: dict[str, list[Finding]] = {}
    for finding in findings:
        alike.setdefault(_sentences(finding, [""], bold), []).append(finding)
    return [
        _sentences(same[0], list(dict.fromkeys(each.subject for each in same)), bold)
        for same in alike.values()
    ]
