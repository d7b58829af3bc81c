"""Check the kernels that follow a plan against fp32, and tune their rules, on a Hopper card.

    python benchmarks/kernel_plans.py plans.json            # check and time, within three minutes
    python benchmarks/kernel_plans.py plans.json --report   # judge today's rules on those times
    python benchmarks/kernel_plans.py plans.json --dry-run  # tiny cases in Triton's interpreter

Each seeded shape is timed in its likeliest plans. The report then lets the rule choose among them
with each of its costs changed, and with each other tile added. A figure is cuBLAS's time over ours.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, product
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

if DRY := "--dry-run" in sys.argv:  # Triton reads this as it is imported
    os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
from tabulate import tabulate

from perfcore.analysis.bench import GROUPS
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.kernels.linear import linear
from perfcore.kernels.matmul import matmul
from perfcore.kernels.plans import INT4_RULE, RULES, Costs, Plan, best_plan, cycles, most_parts
from perfcore.kernels.quantize import QuantizedWeight, quantize
from perfcore.kernels.tiles import Tile
from perfcore.measure import timer

Record = dict[str, Any]
Operands = tuple[torch.Tensor, Any]

OTHER_TILES = {
    "fitted": (
        *(Tile(128, 128, 64, 8, 5), Tile(64, 128, 64, 4, 6), Tile(64, 64, 64, 4, 6)),
        *(Tile(32, 64, 256, 4, 4), Tile(16, 64, 256, 4, 5), Tile(16, 128, 128, 4, 5)),
    ),
    INT4_RULE: (
        *(Tile(16, 64, 128, 4, 3), Tile(16, 128, 128, 4, 4), Tile(16, 128, 128, 8, 5)),
        *(Tile(32, 64, 128, 4, 4), Tile(64, 64, 128, 4, 3)),
    ),
}
# A mix that comes twice gets twice the shapes.
MIXES = ("llm", "matmul", "llm", "squares", "linear", "linear4", "linear16", "linear64")
DEVICE, DTYPE = ("cpu", torch.float16) if DRY else ("cuda", torch.bfloat16)
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
TIMED_UNTIL_S, MOST_PLANS = 160, 3 if DRY else 20


def operands(rule: str, m: int, n: int, k: int, dtype: torch.dtype = DTYPE) -> Operands:
    x, weight = (torch.randn(rows, k, device=DEVICE, dtype=dtype) for rows in (m, n))
    return x, quantize(weight, 4) if rule == INT4_RULE else weight.T


def run(x: torch.Tensor, weight: Any, plan: Plan | None) -> torch.Tensor:
    if isinstance(weight, QuantizedWeight):
        return linear(x, weight, plan=plan)
    return matmul(x, weight, plan=plan)


def error(x: torch.Tensor, weight: Any, plan: Plan) -> float:
    """Over the dtype's tolerance. It is infinite if two runs differ."""
    exact = weight.dequantize().T if isinstance(weight, QuantizedWeight) else weight.float()
    expected, actual = x[-512:].float() @ exact, run(x, weight, plan)
    found = float((actual[-512:] - expected).norm() / expected.norm()) / TOLERANCE[x.dtype]
    return found if torch.equal(actual, run(x, weight, plan)) else float("inf")


def check(rule: str, tile: Tile) -> str | None:
    """Why a tile fails, if it does. This also leaves what will be timed in Triton's disk cache."""
    shapes = [(tile.m + 3, 35, 300)] if DRY else [(301, 4112, 2096), (3, 1001, 2101)]
    splits = [3] if DRY else [1, 3, 6, 16]
    for shape, dtype in product(shapes, {DTYPE, torch.float16}):
        x, weight = operands(rule, *shape, dtype)
        layouts = [weight, weight.contiguous()] if rule == "fitted" and dtype == DTYPE else [weight]
        for b, split in product(layouts, {min(split, most_parts(tile)) for split in splits}):
            try:
                if not (found := error(x, b, Plan(tile, split))) <= 1:
                    return f"{found:.2g} tolerances off at {shape}, {dtype}, split {split}"
            except Exception as failure:
                return f"{failure!r} at {shape}, {dtype}, split {split}"
    return None


def candidates(rule: str, tiles: list[Tile], shape: tuple[int, int, int, int]) -> list[Plan]:
    """The rule's choice, and each tile unsplit and near its best split, while it is promising."""

    def estimate(plan: Plan) -> float:
        return cycles(rule, plan, *shape, Costs())

    chosen, found = best_plan(rule, *shape), set()
    for tile in tiles:
        if rule == INT4_RULE and tile.m != chosen.tile.m:
            continue
        splits = [Plan(tile, split) for split in range(1, most_parts(tile) + 1)]
        best = min(splits, key=estimate).split
        found |= {plan for plan in splits if plan.split in (1, best // 2, best, 2 * best)}
    likely = sorted((p for p in found if estimate(p) <= 1.5 * estimate(chosen)), key=estimate)
    return list(dict.fromkeys([chosen] * (chosen.tile in tiles) + likely))[:MOST_PLANS]


def timed(group: str, rng: Random, passed: dict[str, list[Tile]], device: Device) -> Record:
    rule, sizes = INT4_RULE if "linear" in group else "fitted", GROUPS[group].mix(rng).values()
    m, n, k = (min(size, 130) for size in sizes) if DRY else sizes
    shape, flops_s = (m, n, k, device.sm_count or 4), 2 * m * n * k / 7e14

    def rotation(kind: str) -> tuple[list[Operands], float]:
        set_bytes = 2 * m * (n + k) + n * k * 2 // (4 if kind == INT4_RULE else 1)
        call_s = 4e-6 + max(flops_s, set_bytes / 3e12)
        sets, _ = timer.input_sets(set_bytes, call_s, device)
        return [operands(kind, m, n, k) for _ in range(sets)], 1.0 if DRY else call_s

    (sets, call_s), plans = rotation(rule), candidates(rule, passed[rule], shape)
    full, full_s = rotation("fitted") if rule == INT4_RULE else (sets, call_s)
    errors = [error(*sets[0], plan) for plan in plans]
    calls = [([partial(torch.mm, *each) for each in full], full_s)]
    calls += [([partial(run, *each, plan) for each in sets], call_s) for plan in (None, *plans)]
    for each, _ in calls[:2]:  # nothing may be compiled or set up while a graph is captured
        each[0]()
    bursts = [timer.Burst(*each, "host" if DRY else "graph") for each in calls]
    timer.sample_bursts(bursts, device)
    cublas_s, default_s, *times_s = (statistics.median(burst.samples_s) for burst in bursts)
    rows = [
        {"tile": plan.tile, "split": plan.split, "time_s": time_s, "tolerances": found}
        for plan, time_s, found in zip(plans, times_s, errors, strict=True)
    ]
    named = {"group": group, "rule": rule, "shape": shape}
    return named | {"cublas_s": cublas_s, "default_s": default_s, "plans": rows}


def measure(path: Path, seed: int) -> None:
    started_s, device = time.monotonic(), local.cpu() if DRY else local.find("cuda")
    tiles = [(rule, tile) for rule, more in OTHER_TILES.items() for tile in (*RULES[rule], *more)]
    # A process for each tile: after one bad address, every later CUDA call of a process fails.
    workers, each = (1, None) if DRY else (14, 1)
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=each) as pool:
        failures = dict(zip(tiles, pool.map(check, *zip(*tiles, strict=True)), strict=True))
    passed = {r: [t for own, t in tiles if own == r and not failures[r, t]] for r in OTHER_TILES}
    results: Record = {"device": device.name, "dry_run": DRY, "seed": seed, "cases": []}
    results |= {"torch": torch.__version__, "triton": triton.__version__}
    results["failures"] = [f"{rule} {tile}: {why}" for (rule, tile), why in failures.items() if why]
    rng = Random(seed)
    if not DRY:
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot capture the default one
    for turn in count():
        path.write_text(json.dumps(results), "utf-8")
        if turn == len(MIXES) if DRY else time.monotonic() > started_s + TIMED_UNTIL_S:
            break
        results["cases"].append(timed(MIXES[turn % len(MIXES)], rng, passed, device))
        torch.cuda.empty_cache()  # the graphs' pools


def choice_s(case: Record, costs: Costs, other: Tile | None = None) -> float:
    """The time of the timed plan that the rule takes. `other` replaces its tile of that shape."""
    tiles = [t for t in RULES[case["rule"]] if not other or t[:2] != other[:2]]
    times_s = {Plan(Tile(*row["tile"]), row["split"]): row["time_s"] for row in case["plans"]}
    allowed = [plan for plan in times_s if plan.tile in (*tiles, other)] or [*times_s]
    m, n, k, sms = case["shape"]
    plan = min(allowed, key=lambda plan: cycles(case["rule"], plan, m, n, k, sms, costs))
    return float(times_s[plan])


def policies(cases: list[Record]) -> Iterator[tuple[str, list[float]]]:
    yield "the default kernel", [case["default_s"] for case in cases]
    yield "the fastest plan", [min(row["time_s"] for row in case["plans"]) for case in cases]
    yield "the rule", (usual_s := [choice_s(case, Costs()) for case in cases])
    changes: dict[str, tuple[Costs, Tile | None]] = {
        f"{name} = {factor * value:g}": (Costs()._replace(**{name: factor * value}), None)
        for (name, value), factor in product(Costs()._asdict().items(), (0.5, 0.8, 1.25, 2))
    }
    changes |= {str(tile): (Costs(), tile) for tiles in OTHER_TILES.values() for tile in tiles}
    for name, change in changes.items():
        times_s = [choice_s(case, *change) for case in cases]
        if statistics.geometric_mean(times_s) < 0.998 * statistics.geometric_mean(usual_s):
            yield name, times_s


def report(results: Record) -> bool:
    """Whether every check passed. Only the changes that would gain are printed."""
    cases, lines = [case for case in results["cases"] if case["plans"]], []
    groups = list(dict.fromkeys(case["group"] for case in cases))
    for name, times_s in policies(cases) if cases else ():
        ratios: dict[str, list[float]] = {group: [] for group in groups}
        for case, time_s in zip(cases, times_s, strict=True):
            ratios[case["group"]].append(case["cublas_s"] / time_s)
        figures = (f"{statistics.geometric_mean(r):.3f} ({min(r):.2f})" for r in ratios.values())
        lines.append([name, *figures])
    failures = results["failures"] + [
        f"{case['shape']} {row}"
        for case in cases
        for row in case["plans"]
        if not row["tolerances"] <= 1
    ]
    where = "a dry run, whose times mean nothing" if results["dry_run"] else results["device"]
    print(f"{len(cases)} shapes on {where}: geometric mean (worst)")
    print(tabulate(lines, ["", *groups]), *failures, f"{len(failures)} checks failed", sep="\n")
    return not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    if not arguments.report:
        measure(arguments.path, arguments.seed)
    sys.exit(not report(json.loads(arguments.path.read_text("utf-8"))))
