"""Time the matmul's likeliest plans on a Hopper card: `python scripts/time_plans.py FILE SECONDS`.

Keep FILE as timings/plans/GPU-NAME.json.gz, where scripts/fit_plans.py finds it. Its name seeds the
draw, so give each file another.
"""

import json
import statistics
import sys
import time
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any

import torch

from perfcore import files
from perfcore.analysis import mixes
from perfcore.analysis.bench import GROUPS
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.kernels import plans
from perfcore.kernels.matmul import matmul
from perfcore.measure import timer

_MIXES = (*(GROUPS[name].mix for name in ("llm", "matmul", "llm", "squares")), mixes.aligned)
_LIKELIEST, _OTHERS = 10, 4


def timed(shape: plans.Shape, rng: Random, device: Device) -> dict[str, Any]:
    (m, n, k), sms = shape, device.sm_count
    given = shape, plans.assumed_rates(shape, sms), plans.Costs()
    every = {plan for rule in plans.RULES[2:] for plan in plans.plans(rule, shape, True, sms)}
    ranked = sorted(sorted(every), key=lambda plan: sum(plans.cycles(plan, *given)))
    others = ranked[_LIKELIEST : 4 * _LIKELIEST]
    chosen = ranked[:_LIKELIEST] + rng.sample(others, min(_OTHERS, len(others)))

    call_s = sum(plans.cycles(ranked[0], *given)) / 2e9
    count, _ = timer.input_sets(2 * (m * k + n * k + m * n), call_s, device)
    random = partial(torch.randn, device=device.address, dtype=torch.bfloat16)
    sets, bursts = [(random(m, k), random(n, k).T) for _ in range(count)], []
    for function in (partial(torch.mm), *(partial(matmul, plan=plan) for plan in chosen)):
        function(*sets[0])  # nothing may be compiled while a graph is captured
        bursts.append(timer.Burst([partial(function, *each) for each in sets], call_s, "graph"))
    timer.sample_bursts(bursts, device)
    cublas_s, *times_s = (statistics.median(burst.samples_s) for burst in bursts)
    return {"shape": shape, "cublas_s": cublas_s, "plans": [*zip(chosen, times_s, strict=True)]}


def main() -> None:
    path, until_s = Path(sys.argv[1]), time.monotonic() + float(sys.argv[2])
    files.check_destination(path)
    device, rng, draws, rows = local.find(), Random(path.name), cycle(_MIXES), []
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        while time.monotonic() < until_s:
            sizes = next(draws)(rng)
            rows.append(timed((sizes["m"], sizes["n"], sizes["k"]), rng, device))
    files.write(path, json.dumps(rows, separators=(",", ":")))


if __name__ == "__main__":
    main()
