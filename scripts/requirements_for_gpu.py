"""Print requirements.txt with the build of torch that this machine's driver and cards can run.

`make` runs this before it downloads anything, so it uses the standard library alone. TORCH_BUILD
in the environment overrides the choice.
"""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

Capability = tuple[int, int]

_DEFAULT_BUILD = "cu130"  # the one on PyPI
_BUILDS = (_DEFAULT_BUILD, "cu128", "cu126", "cpu")
_LAST_CU128_PINS = {"torch": "2.11.0", "triton": "3.6.0"}
_CUDA_13_DRIVER, _CUDA_12_8_DRIVER, _CUDA_12_DRIVER = 580, 570, 525
_MAXWELL, _TURING, _BLACKWELL = (5, 0), (7, 5), (10, 0)


def _query(field: str) -> list[tuple[int, int]]:
    """A version number for each card. Empty where there is no driver, or it does not answer."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [(int(a), int(b)) for a, b in re.findall(r"^(\d+)\.(\d+)", answer, re.MULTILINE)]


def suitable_build(driver: int, cards: Sequence[Capability]) -> str | None:
    """A build that runs every card or, where none does, the newest card."""
    newest = max(cards, default=_TURING)
    if driver < _CUDA_12_DRIVER or newest < _MAXWELL:
        return None
    if newest >= _BLACKWELL and driver < _CUDA_13_DRIVER:
        return "cu128" if driver >= _CUDA_12_8_DRIVER else None
    if newest >= _BLACKWELL:
        return _DEFAULT_BUILD
    if driver < _CUDA_13_DRIVER or min(cards, default=_TURING) < _TURING:
        return "cu126"
    return _DEFAULT_BUILD


def _detected_build() -> str:
    if not (drivers := _query("driver_version")):
        return _DEFAULT_BUILD
    driver, cards = drivers[0][0], _query("compute_cap")
    found = f"driver {driver}"
    if cards:
        found += " and compute capability " + ", ".join(f"{a}.{b}" for a, b in sorted(set(cards)))
    if (build := suitable_build(driver, cards)) is None:
        sys.exit(
            f"No build of torch 2.11 or newer runs on {found}. Upgrade the driver to "
            f"{_CUDA_13_DRIVER}, or use the CPU: make run TORCH_BUILD=cpu"
        )
    print(f"Found {found}, so torch's {build} build will be installed.", file=sys.stderr)
    return build


def requirements(pinned: str, build: str) -> str:
    if build == _DEFAULT_BUILD:
        return pinned
    if build == "cu128":
        for name, version in _LAST_CU128_PINS.items():
            pinned = re.sub(rf"(?m)^{name}==.*", f"{name}=={version}", pinned)
    pinned = re.sub(r"(?m)^torch==\S+", rf"\g<0>+{build}", pinned)
    return f"--extra-index-url https://download.pytorch.org/whl/{build}\n{pinned}"


def main() -> None:
    build = os.environ.get("TORCH_BUILD") or _detected_build()
    if build not in _BUILDS:
        sys.exit(f"TORCH_BUILD must be one of {', '.join(_BUILDS)}, got {build!r}")
    pinned = (Path(__file__).parents[1] / "requirements.txt").read_text("utf-8")
    print(requirements(pinned, build), end="")


if __name__ == "__main__":
    main()
