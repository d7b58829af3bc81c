"""The fields of a trace event that are read. The decoder skips all others without building them."""

from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, field

_ABSENT = Raw()


class Args(msgspec.Struct, gc=False, frozen=True):
    correlation: int | None = None
    sequence: int | None = field(name="Sequence number", default=None)
    device: int | str | None = None
    stream: int | str | None = None
    copied_bytes: int | None = field(name="bytes", default=None)
    # Shapes repeat, so they stay text until the distinct ones are known.
    dims: Raw = field(name="Input Dims", default=_ABSENT)
    early_dims: Raw = field(name="Input dims", default=_ABSENT)
    types: Raw = field(name="Input type", default=_ABSENT)
    strides: Raw = field(name="Input Strides", default=_ABSENT)
    values: Raw = field(name="Concrete Inputs", default=_ABSENT)
    change_bytes: int | None = field(name="Bytes", default=None)
    allocated_bytes: int | None = field(name="Total Allocated", default=None)
    reserved_bytes: int | None = field(name="Total Reserved", default=None)
    device_type: int | None = field(name="Device Type", default=None)
    device_id: int | None = field(name="Device Id", default=None)


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    # Microseconds. At the epoch a float could not tell 0.1 from 0.2.
    ts: int | Decimal | None = None
    dur: float | None = None
    args: Args = Args()


decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_event = msgspec.json.Decoder(Event, strict=False).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def _fitting(members: dict[str, Any], kind: type) -> dict[str, Any]:
    def fits(key: str) -> bool:
        try:
            msgspec.json.decode(_encode({key: members[key]}), type=kind, strict=False)
        except msgspec.DecodeError:
            return False
        return True

    return {key: value for key, value in members.items() if fits(key)}


def to_event(members: dict[str, Any]) -> tuple[Event, bool]:
    """The event, and whether a field had to be left unknown for being of the wrong type."""
    members = {key: value for key, value in members.items() if value is not None}
    try:
        return decode_event(_encode(members)), False
    except msgspec.DecodeError:
        if isinstance(members.get("args"), dict):
            members = members | {"args": _fitting(members["args"], Args)}
        return decode_event(_encode(_fitting(members, Event))), True
