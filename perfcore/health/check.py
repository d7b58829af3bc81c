"""One question about a card or a machine, and its answer as a finding."""

from dataclasses import dataclass
from typing import Any

from perfcore.findings import Finding

# Each status, with its word in reports. A note counts neither for nor against.
LABELS = {
    "fault": "Fault",
    "warning": "Warning",
    "unknown": "Not judged",
    "note": "Note",
    "ok": "OK",
}


@dataclass(frozen=True, kw_only=True)
class Check(Finding):
    """Its subject is the question's name, and its cause the kind of answer."""

    status: str
    remedy: str | None = None
    essential: bool = False  # a card is not called sound while this is unknown

    def record(self) -> dict[str, Any]:
        return {
            "name": self.subject,
            "status": self.status,
            "detail": self.text,
            "remedy": self.remedy,
            "cause": self.cause,
            "figures": dict(self.figures),
        }


def answer(
    name: str,
    status: str,
    cause: str,
    detail: str = "",
    remedy: str | None = None,
    *,
    essential: bool = False,
    **figures: Any,
) -> Check:
    """`detail` is a template. Outside text goes in as a figure, never into the template."""
    return Check(
        name, cause, None, detail, figures, status=status, remedy=remedy, essential=essential
    )


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."
