"""One question about a card or a machine, and its answer."""

from dataclasses import dataclass

# Each status, with its word in reports. A note counts neither for nor against.
LABELS = {
    "fault": "Fault",
    "warning": "Warning",
    "unknown": "Not judged",
    "note": "Note",
    "ok": "OK",
}


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str
    remedy: str | None = None
    essential: bool = False  # a card is not called sound while this is unknown


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."
