"""Make perfcore/costmodel/fits/links/nccl.toml again: `python scripts/fit_collectives.py FILE`.

FILE holds nccl-tests results, as docs/reference/experiments.md describes. Each card in it gets a
fit, and the PCIe cards one more together. Every number starts from a round value, never from an
earlier fit.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from perfcore import files
from perfcore.costmodel.timing.collectives import ANY_PCIE, FITS, Link, LinkFit, Protocol
from perfcore.hardware import catalogue
from perfcore.results import nccl_tests
from perfcore.results.nccl_tests import Timed

_CREDIT = """\
# Written by scripts/fit_collectives.py, from the nccl-tests results in NVIDIA's
# ai-dynamo/aiconfigurator at 095f58a (Apache-2.0). A protocol is [start_s, hop_s, efficiency].
"""
_PROTOCOLS = {"LL": (5e-6, 1e-6, 0.3), "LL128": (15e-6, 2e-6, 0.7), "Simple": (40e-6, 4e-6, 1)}
_SENDS = {"LL": (7e-6, 0.3e-6, 0.3), "Simple": (20e-6, 1e-6, 1)}  # sends have no LL128
_GROUPS = ("ring", "all_reduce", "all_to_all")
_PULL = 0.02  # towards the start, which only decides what the timings leave open
_RANGE_SHARE = 0.92  # over 90%, since a fit misses new rows by more than its own


def read(path: str) -> list[Timed]:
    return nccl_tests.parse(files.read_text(Path(path), nccl_tests.MAX_BYTES))


def _protocols(usual: Mapping[str, Sequence[float]], more: Iterator[float]) -> dict[str, Protocol]:
    """No protocol's hop is quicker than LL's, and none is more efficient than Simple."""
    found: dict[str, Protocol] = {}
    for name, (start_s, hop_s, efficiency) in usual.items():
        hop_s = hop_s * next(more) + (found["LL"].hop_s if found else 0)
        efficiency = 1 if name == "Simple" else min(efficiency * next(more), 1)
        found[name] = Protocol(start_s * next(more), hop_s, efficiency)
    return found


def _fit_at(factors: NDArray[np.float64]) -> LinkFit:
    """The starting values, each times the next of these factors."""
    more = map(float, factors)
    ring, sends = _protocols(_PROTOCOLS, more), _protocols(_SENDS, more)
    return LinkFit(ring, sends, {name: (next(more), next(more), next(more)) for name in _GROUPS}, 1)


def log_errors(fit: LinkFit, timings: Sequence[Timed]) -> NDArray[np.float64]:
    gpus = {timed.gpu for timed in timings}
    links = {gpu: Link(fit, catalogue.by_key(gpu).link_bytes_per_s) for gpu in gpus}
    return np.log([links[gpu].timing(call).time_s / time_s for gpu, call, time_s in timings])


def fit(timings: Sequence[Timed]) -> LinkFit:
    """Least squares in log time. One server's outliers count less; several servers' do not."""
    several = len({timed.gpu for timed in timings}) > 1
    count = 3 * (len(_PROTOCOLS) + len(_SENDS) + len(_GROUPS)) - 2

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([log_errors(_fit_at(np.exp(logs)), timings), _PULL * logs])

    logs = np.zeros(count)
    for scale in (1, 1 if several else 0.05):
        logs = least_squares(residuals, logs, loss="soft_l1", f_scale=scale, ftol=1e-4).x
    found = _fit_at(np.exp(logs))
    misses = np.abs(log_errors(found, timings))
    return replace(found, spread=float(np.exp(np.quantile(misses, _RANGE_SHARE))))


def by_server(timings: Sequence[Timed]) -> dict[str, list[Timed]]:
    servers: dict[str, list[Timed]] = {}
    for timed in timings:
        servers.setdefault(catalogue.by_key(timed.gpu).key, []).append(timed)
    return servers | {ANY_PCIE: [t for t in timings if not catalogue.by_key(t.gpu).has_nvlink]}


def _toml(name: str, found: LinkFit) -> str:
    lines = [f"\n[{name}]", f"spread = {found.spread:.3g}"]
    for table in ("ring", "all_to_all", "bus_shares"):
        for key, numbers in getattr(found, table).items():
            lines.append(f"{table}.{key} = [{', '.join(f'{each:.3g}' for each in numbers)}]")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    servers = by_server(read(sys.argv[1]))
    FITS.write_text(_CREDIT + "".join(_toml(name, fit(rows)) for name, rows in servers.items()))
