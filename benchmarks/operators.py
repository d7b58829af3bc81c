"""The cost model's error on whole steps' kernel time: `python benchmarks/operators.py [TRACE ...]`.

Each trace needs shapes. Its operators are priced on its own card and compared with their kernels'
time. Without arguments it takes the reference traces, and skips where they are absent.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from perfcore.hardware import catalogue
from perfcore.traces import reader
from perfcore.traces.model import Trace
from perfcore.traces.prediction import Pricer
from perfcore.traces.report import Run
from perfcore.traces.work import Group, group_operators

REFERENCE = Path(__file__).parents[2] / "shared" / "data" / "modules"
TARGETS = "mean error 10%, none over 25%, 95% of kernel time modelled"


def priced(trace: Trace) -> Iterator[tuple[Group, float | None]]:
    """Each operator, with its predicted kernel time where there is a model of its kind."""
    sheet = catalogue.identify(trace.device) if trace.device else None
    if sheet is None:
        raise SystemExit(f"{trace.label} was not recorded on a catalogued card")
    groups = group_operators(trace)
    predictions = Pricer(groups, sheet, sheet).predictions
    for number, group in enumerate(groups.all):
        prediction = predictions.get(number) if group.work and group.work.modelled else None
        yield group, prediction.kernel_time_s * group.calls if prediction else None


def reported(trace: Trace) -> tuple[object, ...]:
    """What `perfcore trace` says, to hold against the same step unprofiled or changed."""
    run = Run([trace])
    report = run.report(run.label_of(None))
    error = (report.projection.predicted_kernel_time_s or 0) / report.summary.kernel_time_s - 1
    gains = ", ".join(f"{found.kind} {1e3 * found.gain_s:.1f}" for found in report.findings)
    step_ms = 1e3 * report.summary.unprofiled_wall_s
    return trace.label, report.projection.priced_share, error, step_ms, gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="*", default=sorted(REFERENCE.glob("*.json.gz")))
    rows, reports = [], []
    for path in parser.parse_args().traces:
        all_s = modelled_s = 0.0
        missed_s = defaultdict[str, float](float)
        for group, predicted_s in priced(trace := reader.read_path(path)):
            all_s += group.time_s
            if predicted_s is not None:
                modelled_s += group.time_s
                missed_s[group.name] += predicted_s - group.time_s
        if modelled_s:
            worst = max(missed_s, key=lambda name: abs(missed_s[name]))
            error = sum(missed_s.values()) / modelled_s
            rows.append((path.name, 1e3 * all_s, modelled_s / all_s, error, worst))
            reports.append(reported(trace))
    if not rows:
        print("skipped: there is no trace with shapes to score")
        return
    headers = "trace", "kernel ms", "modelled", "error", "most missed"
    print(tabulate(rows, headers, floatfmt=("", ".2f", ".1%", "+.1%")))
    errors = [abs(row[3]) for row in rows]
    print(f"\nmean error {fmean(errors):.1%}, worst {max(errors):.1%}; the targets: {TARGETS}")
    titles = "trace", "priced", "error of the whole", "unprofiled ms", "gains, ms"
    print(f"\n{tabulate(reports, titles, floatfmt=('', '.1%', '+.1%', '.1f'))}")


if __name__ == "__main__":
    main()
