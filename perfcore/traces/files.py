"""The files that a command line names: traces, or folders with one for each rank."""

from collections.abc import Iterable
from pathlib import Path

from perfcore.errors import InputError

MAX_FILES = 256
LAUNCH_VARIABLE = "PERFCORE_TRACES"  # how `perfcore serve --trace` tells the app


def check_count(count: int) -> None:
    if count > MAX_FILES:
        raise InputError(f"there are {count:,} files and the limit is {MAX_FILES}; pick some ranks")


def _in_folder(folder: Path) -> list[Path]:
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.name.lower().endswith((".json", ".json.gz")) and not path.name.startswith(".")
    ]
    if not found:
        raise InputError(f"the folder {folder} has no .json or .json.gz file")
    return found


def expand(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        try:
            path.stat()
            files += _in_folder(path) if path.is_dir() else [path]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
    check_count(len(files))
    return list(dict.fromkeys(files))
