"""The files that a command line names: traces, or folders with one for each rank in them."""

from collections.abc import Iterable
from pathlib import Path

from perfcore.errors import InputError

MAX_FILES = 256
_MAX_ENTRIES = 10_000  # of a folder or an archive, traces or not
LAUNCH_VARIABLE = "PERFCORE_TRACES"  # how `perfcore serve --trace` tells the app


def check_count(count: int) -> None:
    if count > MAX_FILES:
        raise InputError(f"there are {count:,} files and the limit is {MAX_FILES}; pick some ranks")


def check_entries(count: int, holder: str) -> None:
    if count > _MAX_ENTRIES:
        raise InputError(
            f"{holder} holds more than the limit of {_MAX_ENTRIES:,} files and folders"
        )


def may_be_a_trace(name: str) -> bool:
    """By its path inside a folder or archive. Hidden ones are copies, such as macOS adds."""
    hidden = any(part.startswith(".") and part != ".." for part in name.split("/"))
    return name.lower().endswith((".json", ".json.gz")) and not hidden


def _in_folder(folder: Path) -> list[Path]:
    found: list[Path] = []
    for count, path in enumerate(folder.rglob("*"), 1):
        if count > _MAX_ENTRIES and found and found[0].parent == folder:
            break  # its own files come first, and are enough
        check_entries(count, f"the folder {folder}")
        if may_be_a_trace(str(path.relative_to(folder))) and not path.is_dir():
            found.append(path)
    if not found:
        raise InputError(f"the folder {folder} has no .json or .json.gz file")
    return sorted(found)


def expand(paths: Iterable[Path]) -> list[Path]:
    """Every file that may be read."""
    files: list[Path] = []
    for path in paths:
        try:
            path.stat()
            files += _in_folder(path) if path.is_dir() else [path]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
    return list(dict.fromkeys(files))
