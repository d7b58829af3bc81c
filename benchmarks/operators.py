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

from perfcore import sources
from perfcore.costmodel.predict import predict
from perfcore.hardware import catalogue
from perfcore.traces import reader
from perfcore.traces.work import Group, group_operators, unit_of

REFERENCE = Path(__file__).parents[2] / "shared" / "data" / "modules"
TARGETS = "mean error 10%, none over 25%, 95% of kernel time modelled"


def priced(path: Path) -> Iterator[tuple[Group, float | None]]:
    """Each operator, with its predicted kernel time where there is a model of its kind."""
    trace = reader.read_path(path)
    sheet = catalogue.identify(trace.device) if trace.device else None
    if sheet is None:
        raise SystemExit(f"{path} was not recorded on a catalogued card")
    card = sources.predicted(sheet.key).card()
    for group in group_operators(trace).all:
        work, prediction = group.work, None
        if work and work.modelled:
            prediction = predict(work.kernel_calls(group.name, unit_of(group, work, sheet)), card)
        yield group, prediction.kernel_time_s * group.calls if prediction else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="*", default=sorted(REFERENCE.glob("*.json.gz")))
    rows = []
    for path in parser.parse_args().traces:
        all_s = modelled_s = 0.0
        missed_s = defaultdict[str, float](float)
        for group, predicted_s in priced(path):
            all_s += group.time_s
            if predicted_s is not None:
                modelled_s += group.time_s
                missed_s[group.name] += predicted_s - group.time_s
        if modelled_s:
            worst = max(missed_s, key=lambda name: abs(missed_s[name]))
            error = sum(missed_s.values()) / modelled_s
            rows.append((path.name, 1e3 * all_s, modelled_s / all_s, error, worst))
    if not rows:
        print("skipped: there is no trace with shapes to score")
        return
    headers = "trace", "kernel ms", "modelled", "error", "most missed"
    print(tabulate(rows, headers, floatfmt=("", ".2f", ".1%", "+.1%")))
    errors = [abs(row[3]) for row in rows]
    print(f"\nmean error {fmean(errors):.1%}, worst {max(errors):.1%}; the targets: {TARGETS}")


if __name__ == "__main__":
    main()
