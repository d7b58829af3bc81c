"""The error of `perfcore infer` on public runs: `python benchmarks/serving.py FILE [--refit]`.

FILE holds the serving runs that docs/development.md describes. `--refit` also fits the overheads
again without each model and without each card, which takes a few minutes. The last table has the
CPU time of a changed setting and of a search over all cards.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from perfcore import escapes, sources, units
from perfcore.calibration import serving_runs
from perfcore.calibration.serving_runs import Floats, PublicRun
from perfcore.hardware.catalogue import whole_cards
from perfcore.llm.configs import load
from perfcore.llm.serving import findings, search
from perfcore.llm.serving.overheads import fitted
from perfcore.llm.serving.plan import Settings, plan_for


def score(
    name: str, runs: Sequence[PublicRun], logs: Floats, *, untimed: bool
) -> dict[str, object]:
    ttft, tpot = abs(np.expm1(logs)).T
    spreads = [run.plan.spread for run in runs]
    if untimed:
        spreads = [fitted().spreads[f"untimed {r.plan.kind}"] for r in runs]
    inside = (abs(logs) <= np.log(spreads)).mean(axis=0)
    shares = {
        "TPOT, mean\n(target 15%)": tpot.mean(),
        "TPOT,\nworst": tpot.max(),
        "TTFT, median\n(target 35%)": np.median(ttft),
        "TTFT,\nworst": ttft.max(),
        "TPOT\nin range": inside[1],
        "TTFT\nin range": inside[0],
    }
    return {"runs of": name, "runs": len(runs)} | {k: units.percent(v) for k, v in shares.items()}


def show(
    title: str,
    runs: Sequence[PublicRun],
    logs: Floats,
    by: Callable[[PublicRun], str],
    *,
    untimed: bool = False,
) -> None:
    parts = {key: [by(run) == key for run in runs] for key in sorted(set(map(by, runs)))}
    parts["all"] = [True] * len(runs)
    if any(run.capped for run in runs):
        parts["all but the capped servers"] = [not run.capped for run in runs]
    lines = [
        score(
            name, [r for r, own in zip(runs, mask, strict=True) if own], logs[mask], untimed=untimed
        )
        for name, mask in parts.items()
    ]
    print(title, escapes.terminal_table(lines), "", sep="\n")


def speeds() -> list[dict[str, object]]:
    """Prices that follow the bandwidth make all cards about as dear, which is the slowest case."""
    lines: list[dict[str, object]] = []
    sheets = whole_cards().values()
    cards = [(sources.predicted(s.key).card(), s.bandwidth_bytes_per_s / 1e12) for s in sheets]
    for name in ("llama-3.1-8b", "qwen3-30b-a3b", "llama-3.1-70b", "deepseek-v3"):
        loaded, start_s = load.from_preset(name), time.process_time()
        plan = plan_for(loaded, sources.predicted("b300").card(), Settings(weights="fp8", tp=8))
        findings.record(plan)
        plan.frontier()
        answered_s = time.process_time()
        found = search.cheapest(loaded, cards, [{}], search.Targets(2, 0.05))
        lines.append(
            {
                "model": name,
                "an answer and its curve\n(target 0.3 s)": units.duration(answered_s - start_s),
                "a search\n(target 5 s)": units.duration(time.process_time() - answered_s),
                "plans": found.tried,
            }
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--refit", action="store_true")
    arguments = parser.parse_args()
    runs, engines = serving_runs.read(arguments.file), fitted().engines
    for title, held_out in (("Deployments that the fit has not seen", True), ("Fitted", False)):
        own = [run for run in runs if run.held_out == held_out]
        show(title, own, serving_runs.log_errors(own, engines), serving_runs.model_of)
    if arguments.refit:
        for what, by in (("model", serving_runs.model_of), ("card", serving_runs.card_of)):
            logs = serving_runs.left_out_errors(runs, by)
            show(f"Each {what} under a fit to the others", runs, logs, by, untimed=True)
    print(escapes.terminal_table(speeds()))


if __name__ == "__main__":
    main()
