"""Make costmodel/fits/operators.toml again: `python scripts/fit_operators.py [FAMILY ...]`.

It is fitted as scripts/fit_kernels.py fits, from round values, to the timings in timings/operators/
(from scripts/time_operators.py). The architecture's own numbers are held. With families, such as
"batch norm", only their numbers are made again.
"""

import json
import math
import statistics
import sys
from collections import defaultdict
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

GPU = "h100-sxm"
_LAST = ("rare convolution",)  # these share kernels with a family that has better timings of them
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
    return "other attention" if isinstance(kernel, FusedAttention) and kernel.extras else ""


def timings(card: Card) -> Iterator[tuple[Call, Timed]]:
    """Each is filed under its family. Its time includes the gaps that a prediction includes."""
    for path in sorted((TIMINGS / "operators").glob(f"{GPU}*.json*")):
        for row in json.loads(files.read_text(path, 10**8))["rows"]:
            arguments = tuple(map(_argument, row["arguments"]))
            call = Call(row["name"], arguments, element_bytes=row["element_bytes"])
            try:
                work = work_of(call)
            except NoModelError:
                continue
            kernels = work.kernel_calls(call.name, "tf32" if row["tf32"] else work.unit)
            family = next(filter(None, map(_family, kernels)), "")
            time_s = row["time_s"] + len(kernels) * gap_s(card)
            cost = Cost(work.flops, work.unit, tuple(kernels), 0, 0)
            yield call, Timed(GPU, family, cost, time_s, min(time_s / _FULL_WEIGHT_S, 1) ** 0.5)


def _values(fit: fits.Fit) -> dict[Key, float]:
    return {
        (table, entry, name): value
        for table in fits.TABLES
        for entry, numbers in getattr(fit, table).items()
        for name, value in numbers._asdict().items()
    }


def _is_ours(key: Key) -> bool:
    return key[0] == "scores" or ":" in key[1]


def fit_family(card: Card, timed: Sequence[Timed], held: Mapping[Key, float]) -> dict[Key, float]:
    """The numbers that these timings depend on, and that are not yet known."""
    users = defaultdict(list)
    for index, each in enumerate(timed):
        for key in keys_of(each, card):
            if key not in held:
                users[key].append(index)
    return fit_numbers({GPU: card}, timed, users, held)


def _spread(card: Card, timed: Sequence[Timed]) -> float:
    """The 92nd percentile of these errors, which is about the 90th of unseen cases'."""
    sizes = [abs(log_error(each.cost, each.time_s, card)) for each in timed]
    return round(math.exp(statistics.quantiles(sizes, n=12)[-1]), 2)


def main(chosen: Sequence[str]) -> None:
    card, by_family = blank_card(GPU), defaultdict(list)
    for _, each in timings(card):
        by_family[each.experiment].append(each)
    families = sorted(filter(None, by_family), key=lambda name: (name in _LAST, name))
    values = {
        key: value
        for key, value in _values(fits.fit_for(card.device.capability)).items()
        if not _is_ours(key)
        or (
            chosen
            and ("other attention" if key[0] == "scores" else key[1].split(":")[0]) not in chosen
        )
    }
    for family in chosen or families:
        values |= fit_family(card, by_family[family], values)
    fitted = with_values({GPU: card}, values)[GPU]
    ours = with_values({GPU: card}, {k: v for k, v in values.items() if _is_ours(k)})[GPU]
    count = sum(len(by_family[family]) for family in families)
    heading = f"# Written by scripts/fit_operators.py from {count:,} timings. See __init__.py."
    spreads = {family: _spread(fitted, by_family[family]) for family in families}
    files.write(fits.OPERATORS, "\n".join([heading, *tables_as_toml(ours.fit, spreads), ""]))


if __name__ == "__main__":
    main(sys.argv[1:])
