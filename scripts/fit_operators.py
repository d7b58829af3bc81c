"""Make costmodel/fits/operators.toml again: `python scripts/fit_operators.py [FAMILY ...]`.

It is fitted as scripts/fit_kernels.py fits, from round values, to the timings in timings/operators/
(from scripts/time_operators.py). The architecture's own numbers are held. With families, such as
"batch norm", only their numbers are made again.
"""

import json
import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fit_kernels import (
    TIMINGS,
    Key,
    Timed,
    blank_card,
    fit_numbers,
    keys_of,
    tables_as_toml,
    with_values,
)

from perfcore import files
from perfcore.calibration.fitting import log_error
from perfcore.costmodel import fits
from perfcore.costmodel.aten.call import Argument, Call, NoModelError, Tensor
from perfcore.costmodel.aten.table import work_of
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost, Elementwise, FusedAttention, ImplicitGemm, KernelCall
from perfcore.costmodel.predict import gap_s

GPUS = ("h100-sxm", "h200-sxm")  # which run the same kernels
# These share kernels with a family that has better timings of them.
_LAST = ("rare convolution", "batch norm", "pooling")
_FEWEST = 20  # timings, for kernels to be fitted ahead of others
_FULL_WEIGHT_S = 50e-6  # shorter kernels count for less, as they do in a model's step


def _argument(plain: Any) -> Argument:
    if isinstance(plain, dict):
        sizes, dtype, strides = plain["tensor"]
        return Tensor(tuple(sizes), dtype, strides and tuple(strides))
    return [*map(_argument, plain)] if isinstance(plain, list) else plain  # type: ignore[list-item]


def _family(call: KernelCall) -> str:
    """Empty for a kernel that the architecture's own file prices."""
    kernel = call.kernel
    if isinstance(kernel, Elementwise | ImplicitGemm) and ":" in kernel.kind:
        return kernel.kind.partition(":")[0]
    if isinstance(kernel, FusedAttention) and (kernel.extras or kernel.backend == "efficient"):
        return "other attention"
    return ""


def timings(cards: Mapping[str, Card], every: int = 1) -> Iterator[tuple[Call, Timed]]:
    """Each is filed under its family. Its time includes the gaps that a prediction includes."""
    paths = [(gpu, path) for gpu in cards for path in (TIMINGS / "operators").glob(f"{gpu}*")]
    for gpu, path in sorted(paths):
        for row in json.loads(files.read_text(path, 10**8))["rows"][::every]:
            arguments = tuple(map(_argument, row["arguments"]))
            call = Call(row["name"], arguments, element_bytes=row["element_bytes"])
            try:
                work = work_of(call)
            except NoModelError:
                continue
            kernels = work.kernel_calls(call.name, "tf32" if row["tf32"] else work.unit)
            family = next(filter(None, map(_family, kernels)), "")
            cost = Cost(work.flops, work.unit, tuple(kernels), 0, 0)
            time_s = row["time_s"] + cost.launches * gap_s(cards[gpu])
            yield call, Timed(gpu, family, cost, time_s, min(time_s / _FULL_WEIGHT_S, 1) ** 0.5)


def values_of(fit: fits.Fit) -> dict[Key, float]:
    return {
        (table, entry, name): value
        for table in fits.TABLES
        for entry, numbers in getattr(fit, table).items()
        for name, value in numbers._asdict().items()
    }


def _is_ours(key: Key) -> bool:
    return key[0] == "scores" or ":" in key[1]


def _unknown(timed: Timed, card: Card, known: Mapping[Key, float]) -> set[Key]:
    """The numbers that it depends on, less those of rows or loops that its kernels do not have."""
    idle = set()
    for call in timed.cost.kernels:
        if isinstance(kernel := call.kernel, Elementwise):
            names = ["row_cycles", "row_latency_cycles"] * (not kernel.width)
            names += ["step_cycles"] * (not kernel.steps)
            idle |= {("elementwise", kernel.kind, name) for name in names}
    return {key for key in keys_of(timed, card) if key not in known} - idle


def fit_family(
    cards: Mapping[str, Card], timed: Sequence[Timed], held: Mapping[Key, float]
) -> dict[Key, float]:
    """Timings with the fewest unknown kernels go first, so that each fit is a small one."""
    values, waiting = (
        dict(held),
        {i: _unknown(each, cards[each.gpu], held) for i, each in enumerate(timed)},
    )
    while waiting := {index: keys for index, keys in waiting.items() if keys}:
        entries = {index: frozenset(key[:2] for key in keys) for index, keys in waiting.items()}
        counts = Counter(entries.values())
        chosen = min(
            counts, key=lambda own: (counts[own] < _FEWEST, len(own), -counts[own], sorted(own))
        )
        if (
            timed[0].experiment == "other attention"
        ):  # attention's are too few to be told apart in turn
            chosen = frozenset().union(*counts)
        users = defaultdict(list)
        for index in [index for index in waiting if entries[index] <= chosen]:
            for key in waiting[index]:
                users[key].append(index)
        values |= fit_numbers(cards, timed, users, values)
        waiting = {i: {key for key in keys if key[:2] not in chosen} for i, keys in waiting.items()}
    return values


def _spread(cards: Mapping[str, Card], timed: Sequence[Timed]) -> float:
    """The 92nd percentile of these errors, which is about the 90th of unseen cases'."""
    sizes = [abs(log_error(each.cost, each.time_s, cards[each.gpu])) for each in timed]
    return round(math.exp(statistics.quantiles(sizes, n=12)[-1]), 2)


def main(chosen: Sequence[str]) -> None:
    cards, by_family = {gpu: blank_card(gpu) for gpu in GPUS}, defaultdict(list)
    for _, each in timings(cards):
        by_family[each.experiment].append(each)
    families = sorted(filter(None, by_family), key=lambda name: (name in _LAST, name))
    values = {
        key: value
        for key, value in values_of(fits.named(fits.HOPPER)).items()
        if not _is_ours(key)
        or (
            chosen
            and ("other attention" if key[0] == "scores" else key[1].split(":")[0]) not in chosen
        )
    }
    for family in chosen or families:
        values |= fit_family(cards, by_family[family], values)
    fitted = with_values(cards, values)
    ours = with_values(cards, {k: v for k, v in values.items() if _is_ours(k)})[GPUS[0]]
    count = sum(len(by_family[family]) for family in families)
    heading = f"# Written by scripts/fit_operators.py from {count:,} timings. See __init__.py."
    spreads = {family: _spread(fitted, by_family[family]) for family in families}
    files.write(fits.OPERATORS, "\n".join([heading, *tables_as_toml(ours.fit, spreads), ""]))


if __name__ == "__main__":
    main(sys.argv[1:])
