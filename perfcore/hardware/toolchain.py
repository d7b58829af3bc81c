"""The compilers and headers that Triton and torch.compile use, looked for as they do."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

NO_NVRTC = "NVRTC's library, libnvrtc, is not installed"


class Tool(NamedTuple):
    path: str | None
    lack: str  # what to say where there is no path
    remedy: str


def _compiler(kind: str, variable: str, names: tuple[str, ...], package: str) -> Tool:
    if (chosen := os.environ.get(variable)) is not None:
        lack = f"{variable} is {chosen!r}, which is not a program"
        return Tool(shutil.which(chosen), lack, f"Unset {variable}, or set it to a {kind} compiler")
    return Tool(
        next(filter(None, map(shutil.which, names)), None),
        f"there is no {kind} compiler ({' or '.join(names)}) on PATH",
        f"Install one (`apt install {package}`), or name one in {variable}",
    )


def c_compiler() -> Tool:
    return _compiler("C", "CC", ("gcc", "clang"), "build-essential")


def cpp_compiler() -> Tool:
    return _compiler("C++", "CXX", ("g++",), "g++")


def python_header() -> Tool:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own
    header = Path(sysconfig.get_paths(scheme)["include"], "Python.h")
    return Tool(
        str(header) if header.is_file() else None,
        f"Python's headers are not in {header.parent}",
        f"Install them (`apt install python{sysconfig.get_python_version()}-dev`)",
    )


def _explained(who: str, *tools: Tool) -> str | None:
    missing = [f"{tool.lack}. {tool.remedy}" for tool in tools if tool.path is None]
    return f"{who}: {'; also, '.join(missing)}" if missing else None


def why_triton_cannot_build() -> str | None:
    """Ask after a failure, not before: Triton needs neither for what its cache already holds."""
    return _explained("Triton cannot build its launcher", c_compiler(), python_header())


def why_cpu_cannot_compile() -> str | None:
    return _explained("torch.compile cannot build for the CPU", cpp_compiler(), python_header())
