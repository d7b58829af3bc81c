"""The cards that ship and those that the user describes. Any other card stays unknown."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from perfcore import files
from perfcore.errors import InputError, quoted
from perfcore.hardware import datasheet
from perfcore.hardware.datasheet import Datasheet as Datasheet
from perfcore.hardware.device import Device

DEFAULT_GPU = "h100-sxm"  # what is predicted for where no card is named or found
FILES_VARIABLE = "PERFCORE_CARDS"  # card files, separated as in PATH; child processes inherit it
_SUFFIXES = (".toml", ".json")


@cache
def _plain(name: str) -> str:
    """Without the brand, case, punctuation, or a MIG profile's media extensions (`+me`)."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=gb)\+.*", "", name.casefold()))
    return "-".join(word for word in words if word not in ("nvidia", "tesla", "geforce"))


@cache
def _shipped() -> Mapping[str, Datasheet]:
    entries = tomllib.loads(Path(__file__).with_name("gpus.toml").read_text("utf-8"))
    sheets = [sheet for entry in entries.items() for sheet in datasheet.from_entry(*entry)]
    return {sheet.key: sheet for sheet in sorted(sheets, key=lambda sheet: bool(sheet.parent))}


def _match(device: Device, sheets: Mapping[str, Datasheet]) -> Datasheet | None:
    matching = (
        sheet
        for sheet in sheets.values()
        if sheet.sm_count == device.sm_count
        and _plain(device.name) in map(_plain, sheet.names)
        and not sheet.calibration
    )
    return min(matching, key=lambda s: abs(s.memory_bytes - device.memory_bytes), default=None)


def _file_key(path: Path) -> str:
    """The file's name. It never hides a card that ships, whose fits and recordings go by key."""
    key = _plain(path.stem)[:60] or "card"
    return f"{key}-file" if key in _shipped() else key


@cache
def _with_files(home: Path, listed: str) -> Mapping[str, Datasheet]:
    """Files are read once. Of two with the same name, the later one counts."""
    kept = sorted(path for path in home.glob("cards/[!.]*") if path.suffix.lower() in _SUFFIXES)
    sheets = dict(_shipped())
    for path in [*kept, *(Path(name) for name in listed.split(os.pathsep) if name)]:
        for sheet in datasheet.read(path, _file_key(path)):
            known = sheet.calibration and _match(sheet.as_device(), _shipped())
            if known:  # its roofline is still its model's datasheet
                label = f"{known.label} ({sheet.key})"
                sheets[sheet.key] = replace(known, key=sheet.key, label=label, calibration=path)
            else:
                sheets[sheet.key] = sheet
    return sheets


def catalogue() -> Mapping[str, Datasheet]:
    return _with_files(files.home(), os.environ.get(FILES_VARIABLE, ""))


def whole_cards() -> Mapping[str, Datasheet]:
    """The catalogue without its MIG slices."""
    return {key: sheet for key, sheet in catalogue().items() if not sheet.parent}


def add_file(path: Path) -> str:
    """Add the card in a file, for this process and its children, and give its key."""
    if os.pathsep in str(path.absolute()):
        raise InputError(
            f"a card file's path cannot hold {os.pathsep!r}, as {path.absolute()} does"
        )
    listed = os.pathsep.join([os.environ.get(FILES_VARIABLE, ""), str(path.absolute())])
    _with_files(files.home(), listed)  # a faulty file is refused before it is listed
    os.environ[FILES_VARIABLE] = listed
    return _file_key(path)


def key_for(name: str) -> str:
    """What `--gpu` takes: a card's name or a card file. Never give it a page visitor's text."""
    if name.lower().endswith(_SUFFIXES):
        return add_file(Path(os.path.expanduser(name)))  # noqa: PTH111 - Path's can raise
    return by_key(name).key


def by_key(key: str) -> Datasheet:
    """By its key, its label, or the whole name that nvidia-smi prints. A part of one is refused."""
    sheets = catalogue()
    if key in sheets:
        return sheets[key]
    keys = {
        _plain(name): sheet.key
        for sheet in reversed(list(sheets.values()))
        for name in (*sheet.names, sheet.label, sheet.key)
    }
    wanted = _plain(re.sub(r"^\s*GPU \d+:|\(UUID.*", "", key[:200]))  # a line of nvidia-smi -L
    if wanted in keys:
        return sheets[keys[wanted]]
    names = [name for name in reversed(keys) if "mig" in wanted or "-mig-" not in name]
    near = [name for name in names if f"-{wanted}-" in f"-{name}-"]
    near += difflib.get_close_matches(wanted, names, 6, 0.3)
    nearest = ", ".join(list(dict.fromkeys(keys[name] for name in near))[:5])
    raise InputError(
        f"unknown GPU {quoted(key)}; {f'the nearest are {nearest}; ' if nearest else ''}"
        "`perfcore list` names them all, and a .toml file can describe another"
    )


def identify(device: Device) -> Datasheet | None:
    """The datasheet whose whole name and SM count match, and whose memory is nearest."""
    return _match(device, _shipped()) or _match(device, catalogue())
