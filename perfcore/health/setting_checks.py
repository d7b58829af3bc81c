"""The settings of this machine that bear on measuring. Each is named only where it applies."""

import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from itertools import groupby
from urllib.request import getproxies

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from perfcore import escapes
from perfcore.hardware import environment, host
from perfcore.hardware.modes import Modes
from perfcore.health.check import Check, answer

# For each field of Modes but `prohibited`, which is an obstacle: its name and what follows from it.
_MODES = {
    "exclusive_process": (
        "Compute mode",
        "The card is in exclusive-process mode. Timing, profiling and collectives take turns at "
        "its one context, which costs a few seconds at each change. Nothing can be measured while "
        "another program holds it, and a worker holds it until it has idled for PERFCORE_IDLE_S.",
    ),
    "mps": (
        "MPS",
        "The card is shared through MPS. Other clients can slow a timing without being noticed, "
        "so results do not say whether they were contended.",
    ),
    "mig": (
        "MIG",
        "This is a slice of a card, which cannot join a collective with other slices. "
        "Its clocks, power, temperature and errors are the whole card's.",
    ),
    "vgpu": (
        "vGPU",
        "This is a virtual GPU. Other machines may take time slices of it, NVML reports little, "
        "and profiling works only if the hypervisor allows it.",
    ),
    "unified_memory": (
        "Unified memory",
        "The card's memory is the host's. A worker is capped at a share of what is available, so "
        "that a large case cannot exhaust the machine.",
    ),
    "wsl": (
        "WSL2",
        "Windows would spill a large case to host memory, so a worker is capped at what is free "
        "on the card. Launches cost more than on Linux, and NVML reports less.",
    ),
}
# A conflict matters here if one of these is at either end of it.
_PACKAGES = ("perfcore", "torch", "triton", "streamlit", "transformers", "huggingface-hub")
_LONGEST_VALUE = 60
# Variables that these platforms set, each of which serves ports through a proxy of its own.
_PLATFORMS = {
    "JUPYTERHUB_SERVICE_PREFIX": "JupyterHub",
    "VSCODE_PROXY_URI": "code-server",
    "RUNPOD_POD_ID": "RunPod",
    "COLAB_RELEASE_TAG": "Colab",
}
_NETWORK = {
    "PERFCORE_PUBLIC_URL": "states the address of a proxy in front of the server",
    "PERFCORE_ALLOWED_HOSTS": "lets the server answer to more host names",
    "HF_HUB_OFFLINE": "can turn downloads from the Hub off",
    "HF_ENDPOINT": "chooses another Hub",
}


def card_modes(modes: Modes) -> Iterator[Check]:
    for mode, (name, detail) in _MODES.items():
        if mode == "exclusive_process" and modes.exclusive_process and modes.mps:
            detail = "The card is in exclusive-process mode, and the MPS server is that process."
        if getattr(modes, mode):
            yield answer(name, "note", mode, detail)


def variables() -> Iterator[Check]:
    in_order = sorted(environment.variables(), key=lambda each: environment.RULES.index(each.rule))
    for rule, group in groupby(in_order, lambda each: each.rule):
        settings = [f"{v.name}={escapes.printable(v.value, _LONGEST_VALUE)}" for v in group]
        outcome = "It stays in force." if rule.kept else "Workers start without it."
        yield answer(
            "Environment",
            "note",
            "kept" if rule.kept else "removed",
            f"{{settings}}: this {rule.effect}. {outcome}",
            settings=settings,
        )


def host_limits() -> Iterator[Check]:
    if job := os.environ.get("SLURM_JOB_ID"):
        detail = "This is job {job}, which sees only the GPUs that it was given."
        yield answer("Slurm", "note", "slurm", detail, job=escapes.printable(job))
    if (memory := host.memory()).origin != "machine":
        detail = "{limit_bytes}, set by {origin}. Workers stay within it."
        figures = {"limit_bytes": memory.amount, "origin": memory.origin}
        yield answer("Host memory limit", "note", "limited").with_detail(detail, **figures)
    if (cores := host.cores()).origin != "machine":
        detail = "{cores:g} of the machine's cores, set by {origin}. Workers use half of those."
        figures = {"cores": cores.amount, "origin": cores.origin}
        yield answer("CPU limit", "note", "limited").with_detail(detail, **figures)


def proxies() -> Iterator[Check]:
    """Only their names are shown, as an address can hold a password."""
    found = {use: url for use, url in getproxies().items() if use in ("all", "http", "https")}
    if found:
        socks = any(url.lower().startswith("socks") for url in found.values())
        detail = "Downloads from the Hub go through the proxy in {variables}."
        names = [f"{use.upper()}_PROXY" for use in sorted(found)]
        if socks and not any(metadata.distributions(name="socksio")):
            detail += " They will fail, as a SOCKS proxy needs the socksio package."
            remedy = "Run `pip install socksio`."
            yield answer("Proxy", "warning", "no_socks", detail, remedy, variables=names)
        else:
            yield answer("Proxy", "note", "proxy", detail, variables=names)


def network() -> Iterator[Check]:
    for name, effect in _NETWORK.items():
        if os.environ.get(name):
            yield answer("Network", "note", "set", f"{{variable}} {effect}.", variable=name)
    platforms = [platform for name, platform in _PLATFORMS.items() if name in os.environ]
    if platforms and not os.environ.get("PERFCORE_PUBLIC_URL"):
        detail = "This looks like {platforms:or}, where a browser comes through a proxy."
        remedy = "Start the server with `--public-url URL`."
        yield answer("Network", "note", "behind_proxy", detail, remedy, platforms=platforms)


def _conflicts() -> Iterator[str]:
    installed: dict[str, metadata.Distribution] = {}
    for each in metadata.distributions():  # the first on the path is the one that is imported
        installed.setdefault(canonicalize_name(each.name or ""), each)
    for name, package in sorted(installed.items()):
        for text in package.requires or ():
            with suppress(InvalidRequirement, InvalidVersion):
                needs = Requirement(text)
                other = installed.get(needed := canonicalize_name(needs.name))
                if (
                    other
                    and (name in _PACKAGES or needed in _PACKAGES)
                    and (needs.marker is None or needs.marker.evaluate({"extra": ""}))
                    and not needs.specifier.contains(other.version, prereleases=True)
                ):
                    wanted = f"{needed}{needs.specifier}"
                    yield f"{name} {package.version} needs {wanted} but has {other.version}"


def dependencies() -> Check:
    name = "Dependencies"
    if conflicts := list(_conflicts()):
        remedy = "Install versions in those ranges, or give perfcore a virtual environment."
        return answer(name, "warning", "conflict", "{conflicts}.", remedy, conflicts=conflicts)
    return answer(name, "ok", "consistent", "The installed versions meet each other's ranges.")
