"""The NCCL model's error on timings that its fit has not seen.

`python scripts/score_collectives.py FILE`, with the file that scripts/fit_collectives.py takes.
The target is a mean error of 12%, with 80 to 97% of the timings inside the 90% range.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from fit_collectives import by_server, fit, read
from tabulate import tabulate

from perfcore.costmodel.timing.collectives import ANY_PCIE, Link, usual_link
from perfcore.hardware import catalogue
from perfcore.results.nccl_tests import Timed

_FOLDS = 3


def _score(cases: Sequence[tuple[Link, Timed]]) -> list[float]:
    ratios = np.array([link.timing(timed.call).time_s / timed.time_s for link, timed in cases])
    spreads = np.array([link.spread(timed.call.ranks) for link, timed in cases])
    errors = np.abs(ratios - 1)
    return [errors.mean(), errors.max(), np.mean(np.abs(np.log(ratios)) <= np.log(spreads))]


def main(path: str) -> None:
    servers, lines, every = by_server(read(path)), [], []
    del servers[ANY_PCIE]
    links = {gpu: usual_link(catalogue.by_key(gpu)) for gpu in servers}
    for gpu, timings in servers.items():
        sizes, cases = sorted({timed.call.tensor_bytes for timed in timings}), []
        for unseen in (sizes[fold::_FOLDS] for fold in range(_FOLDS)):
            seen = [timed for timed in timings if timed.call.tensor_bytes not in unseen]
            link = replace(links[gpu], fit=fit(seen))
            cases += [(link, timed) for timed in timings if timed.call.tensor_bytes in unseen]
        lines.append([gpu, "its other sizes", *_score(cases)])
        every += cases
    lines.append(["all", "their other sizes", *_score(every)])
    for gpu, timings in servers.items():
        for other in sorted(servers.keys() - {gpu}):
            if catalogue.by_key(gpu).has_nvlink == catalogue.by_key(other).has_nvlink:
                link = replace(links[gpu], fit=links[other].fit, basis="datasheet")
                lines.append([gpu, other, *_score([(link, timed) for timed in timings])])
    print(tabulate(lines, ["card", "fitted to", "mean", "worst", "in range"], floatfmt=".1%"))


if __name__ == "__main__":
    main(sys.argv[1])
