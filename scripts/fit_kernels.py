"""Make the files in perfcore/costmodel/fits again: `python scripts/fit_kernels.py`.

An architecture is fitted to its cards' timings in timings/ (from scripts/time_kernels.py or
`perfcore accuracy --out`), their recordings and their calibrations' probes. Every number starts
from a round value, never from an earlier fit. The cards' constants are held at their calibrations',
which keeps the meaning of the constants in users' own calibrations.

Given entries, such as "gemm triton" or "int4", it fits those alone and keeps the other numbers.
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec

from perfcore import files
from perfcore.calibration.fitting import errors_by_family, log_error, loss, minimise
from perfcore.costmodel import fits
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import catalogue
from perfcore.hardware.device import Device
from perfcore.results import calibrations, recorded

TIMINGS = Path(__file__).parents[1] / "timings"
ARCHITECTURES = {"hopper": ("h100-sxm", "h200-sxm")}  # calibrations start from the first card
UNSEEN = "h100-sxm"  # whose recorded accuracy cases are kept out of the fit, to score it on

# Each stage fits the numbers that its experiments use and that no earlier stage has fitted.
STAGES = (("fusion",), ("matmul", "bmm", "precision", "linear"), ("attention", "decode"))
_SWEEP_WEIGHT = 0.5  # the recordings' sweeps repeat similar shapes, where random cases do not
_MOST_FROM_A_SWEEP = 400
_PULL = 0.05  # towards the start, which only decides what the timings leave open
_LEAST_GAIN = 0.03  # in summed log errors: what a number must gain over its default to be kept
_UNMODELLED_SPREAD = 1.6  # a guess, for kernels that have no model of their own

Key = tuple[str, str, str]  # a table, an entry and its field

# By the ending of "table field", first match: (the start, the least possible, the most possible).
_FREE = (1e-300, 1e300)
_STARTS: dict[str | tuple[str, ...], tuple[float, float, float]] = {
    "elementwise latency_cycles": (500, *_FREE),  # about one more trip to L2 and back
    ("ragged_cycles", "partial_cycles"): (500, *_FREE),
    "operator elementwise element_cycles": (1, *_FREE),  # they spend many on their indices
    "stall_cycles": (1000, *_FREE),  # a trip to L2 and back, for each operand
    "gemm slice_cycles": (200, *_FREE),  # a trip to L2, over a few stages
    ("int4 warp_cycles", "int4 wait_cycles"): (200, *_FREE),
    ("int4 latency_cycles", "int4 alone_cycles", "int4 round_cycles"): (1000, *_FREE),
    "token_cycles": (10, *_FREE),
    "step_cycles": (0.1, *_FREE),
    ("mask_cycles", "causal_cycles"): (0.01, *_FREE),
    ("element_cycles", "score_cycles"): (0.2, *_FREE),
    ("tile_cycles", "row_cycles", "split_cycles", "slice_cycles"): (100, *_FREE),
    "_cycles": (2000, *_FREE),
    "diagonal_keys": (64, *_FREE),  # half a block
    "dram_slowdown": (1.05, 1, 1e300),
    "paging_share": (0.03, *_FREE),
    "power_overlap": (2, 1, 1e300),
    "overlap": (3, 1, 1e300),  # two times take no longer than their sum
    "slowdown": (1.2, 1, 1e300),
    ("bandwidth_share", "tail_share"): (0.98, 1e-300, 1),
    "_saving": (0.5, 1e-300, 1),
    ("_passes", "_l2s", "l2_kept_share"): (0.5, *_FREE),
    "gemm load_share": (1.3, *_FREE),
    "gemm math_share": (1.1, *_FREE),
    "_share": (1, *_FREE),
}
# Free from the start, these would hide a kernel's other costs before the fit had found them.
_FREED_LAST = ("overlap", "bandwidth_share", "tail_share")
# What the timings cannot tell from another number, and so is set by reasoning.
_HELD: dict[Key, float] = {
    # A copy is what the launch cost is measured with, so it has no cost of its own.
    ("elementwise", "copy", "latency_cycles"): 0,
    ("elementwise", "copy", "element_cycles"): 0,
    # These are timed only in chains. A broadcast's cost is its index arithmetic, where the other
    # two run few instructions, as a copy does.
    ("elementwise", "broadcast", "bandwidth_share"): 1,
    ("elementwise", "exp", "latency_cycles"): 0,
    # Timed only on an H200, whose DRAM it leaves mostly idle.
    ("elementwise", "int4 of torch", "bandwidth_share"): 1,
    ("elementwise", "row sum", "element_cycles"): 0,
    # Hopper runs another int4 kernel, so no timing has this one. These were fitted on Hopper.
    ("elementwise", "int4", "latency_cycles"): 6570,
    ("elementwise", "int4", "element_cycles"): 0.0397,
    ("elementwise", "int4", "bandwidth_share"): 0.866,
    # Timed almost only in bf16, where its instructions and its bytes cannot be told apart.
    ("elementwise", "builtin softmax wide", "bandwidth_share"): 1,
    # It reads each row twice, and by then L2 has lost most fp32 rows.
    ("elementwise", "builtin rmsnorm fp32", "bandwidth_share"): 0.7,
    # This one always merges, so its latency includes the merge's.
    ("decode", "flash", "merge_cycles"): 0,
    # On Hopper only tf32 runs these, and loads limit it. Their arithmetic is taken to be as fast as
    # that of cuBLAS's other kernels.
    ("gemm", "fixed", "math_share"): 1.05,
    # Our matmul's wide tiles are timed only where they are compute-bound, which says nothing of
    # what their width costs DRAM. That is taken to be what it costs cuBLAS's kernels.
    ("gemm", "triton", "paging_share"): 0.024,
    # Narrow loads feed the older matrix instruction, which reaches about this share of Hopper's.
    ("gemm", "load4", "math_share"): 0.65,
    ("gemm", "load2", "math_share"): 0.65,
}


class Timed(NamedTuple):
    gpu: str
    experiment: str
    cost: Cost
    time_s: float
    weight: float


def _documents(gpu: str) -> Iterator[tuple[Path, float]]:
    yield calibrations.SHIPPED / f"{gpu}.json", 1
    yield from ((path, 1) for path in sorted(TIMINGS.glob(f"{gpu}*.json*")))
    if gpu != UNSEEN:
        yield recorded.FOLDER / gpu / "accuracy.json.gz", 1
    names = [name for stage in STAGES for name in stage if recorded.has(gpu, name)]
    yield from ((recorded.FOLDER / gpu / f"{name}.json.gz", _SWEEP_WEIGHT) for name in names)


def timings(gpu: str) -> Iterator[Timed]:
    """Bursts on the whole of an undisturbed card."""
    for path, weight in _documents(gpu):
        document = json.loads(files.read_text(path, 10**8))
        device = msgspec.convert(document["device"], Device)
        assert catalogue.identify(device) == catalogue.by_key(gpu), f"{path} is another card's"
        rows = document.get("rows") or document["probes"]
        if weight < 1:
            rows = Random(gpu).sample(rows, min(len(rows), _MOST_FROM_A_SWEEP))
        for row in rows:
            disturbed = row.get("throttle") or row.get("contended") or "sms" in row["params"]
            if row["time_s"] and not disturbed and row.get("load", "burst") == "burst":
                name = row.get("experiment") or document["experiment"]
                cost = registry.find(name).cost(Case(row["params"], row["variant"], device))
                # Kinds with a colon belong to scripts/fit_operators.py.
                if not any(":" in getattr(call.kernel, "kind", "") for call in cost.kernels):
                    yield Timed(gpu, name, cost, row["time_s"], weight)


def neutral(key: Key) -> tuple[float, float, float]:
    if key[0] == "constants":
        return 0.4 if key[2].endswith("cycle") else 0.8, 1e-300, 1
    name = f"{'operator ' * (':' in key[1])}{key[0]} {key[2]}"
    return next(value for ending, value in _STARTS.items() if name.endswith(ending))


def blank_card(gpu: str) -> Card:
    calibration = json.loads((calibrations.SHIPPED / f"{gpu}.json").read_text("utf-8"))
    device, constants = msgspec.convert(calibration["device"], Device), calibration["constants"]
    empty: dict[str, Any] = {table: {} for table in fits.TABLES}
    fit = fits.Fit(gpu, fits.HOPPER, constants, defaultdict(lambda: 1.0), **empty)
    return Card(device, catalogue.by_key(gpu), None, device.l2_bytes, constants, fit.spreads, fit)


class _Watched(dict[str, Any]):
    """A table that notes which of its entries a prediction reads, and makes the missing ones."""

    def __init__(self, table: str, read: set[tuple[str, str]]) -> None:
        self._table, self._read = table, read

    def __contains__(self, entry: object) -> bool:
        return True

    def __missing__(self, entry: str) -> Any:
        self._read.add((self._table, entry))
        kind = fits.TABLES[self._table]
        return kind(*(neutral((self._table, entry, name))[0] for name in kind._fields))


def keys_of(timed: Timed, card: Card) -> list[Key]:
    """The numbers that this timing's prediction depends on."""
    read: set[tuple[str, str]] = set()
    tables: dict[str, Any] = {table: _Watched(table, read) for table in fits.TABLES}
    log_error(timed.cost, timed.time_s, replace(card, fit=replace(card.fit, **tables)))
    return [(table, entry, name) for table, entry in read for name in fits.TABLES[table]._fields]


def with_values(cards: Mapping[str, Card], values: Mapping[Key, float]) -> dict[str, Card]:
    """An entry is replaced whole. A card's constant is given as a share of what it is now."""
    entries: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for (table, entry, name), value in values.items():
        entries[table][entry][name] = value
    changed = {}
    for gpu, card in cards.items():
        tables: dict[str, Any] = {
            table: getattr(card.fit, table)
            | {entry: kind(**numbers) for entry, numbers in entries[table].items()}
            for table, kind in fits.TABLES.items()
        }
        shares = entries["constants"][gpu]
        card = card.with_constants({name: card.constants[name] * s for name, s in shares.items()})
        changed[gpu] = replace(card, fit=replace(card.fit, **tables))
    return changed


def fit_numbers(
    cards: Mapping[str, Card],
    timed: Sequence[Timed],
    users: Mapping[Key, Sequence[int]],
    others: Mapping[Key, float],
    tolerance: float = 1e-4,
) -> dict[Key, float]:
    """`users` lists the timings that depend on each number. One that gains little is dropped."""

    def errors(trial: Mapping[Key, float], indices: Sequence[int]) -> list[float]:
        changed, chosen = with_values(cards, {**others, **trial}), map(timed.__getitem__, indices)
        return [t.weight * log_error(t.cost, t.time_s, changed[t.gpu]) for t in chosen]

    def improved(values: dict[Key, float], free: Sequence[Key]) -> dict[Key, float]:
        return values | minimise(
            lambda trial, indices: errors(values | trial, indices),
            {key: values[key] for key in free},
            {key: users[key] for key in free},
            _PULL,
            lambda key: neutral(key)[1:],
            tolerance,
        )

    values = {key: neutral(key)[0] for key in sorted(users)}
    values = improved(values, [key for key in values if not key[2].endswith(_FREED_LAST)])
    values, kept = improved(values, list(values)), []
    for key in values:
        if key[0] == "constants":
            kept.append(key)
            continue
        dropped = values | {key: fits.TABLES[key[0]]._field_defaults[key[2]]}
        if loss(errors(dropped, users[key])) - loss(errors(values, users[key])) < _LEAST_GAIN:
            values = dropped
        else:
            kept.append(key)
    return {key: float(f"{value:.3g}") for key, value in improved(values, kept).items()}


def fit_architecture(
    cards: Mapping[str, Card], timed: Sequence[Timed], held: Mapping[Key, float]
) -> dict[str, Card]:
    values, users = dict(held), defaultdict(list)
    for names in STAGES:
        free = set()
        for index, each in enumerate(timed):
            for key in keys_of(each, cards[each.gpu]) if each.experiment in names else ():
                users[key].append(index)
                # An elementwise kernel is fitted again where it turns up at other sizes.
                if key not in values or (key[0] == "elementwise" and key[1] != "copy"):
                    free.add(key)
        free -= held.keys()
        if free:
            values |= fit_numbers(cards, timed, {key: users[key] for key in free}, values)
    return with_values(cards, values)


def _spreads(cards: Mapping[str, Card], timed: Sequence[Timed]) -> dict[str, float]:
    """The 92nd percentile of these errors, which is about the 90th of unseen cases'."""
    found = errors_by_family((each.cost, each.time_s, cards[each.gpu]) for each in timed)
    random = errors_by_family((t.cost, t.time_s, cards[t.gpu]) for t in timed if t.weight == 1)
    return {
        family: round(math.exp(statistics.quantiles(random.get(family, sizes), n=12)[-1]), 2)
        for family, sizes in sorted(found.items())
    } | {"unmodelled": _UNMODELLED_SPREAD}


def tables_as_toml(fit: fits.Fit, spreads: Mapping[str, float]) -> list[str]:
    lines = ["", "[spreads]", *(f'"{family}" = {spread}' for family, spread in spreads.items())]
    for table in fits.TABLES:
        if entries := getattr(fit, table):
            lines += ["", f"[{table}]"]
        for name, entry in sorted(entries.items()):
            own = {k: v for k, v in entry._asdict().items() if v != entry._field_defaults[k]}
            lines.append(f'"{name}" = {{ {", ".join(f"{k} = {v:g}" for k, v in own.items())} }}')
    return lines


def as_toml(card: Card, spreads: Mapping[str, float], count: int) -> str:
    lines = [f"# Written by scripts/fit_kernels.py from {count:,} timings. See __init__.py.", ""]
    lines += [f'gpu = "{card.fit.gpu}"', f'architecture = "{card.fit.architecture}"']
    lines += ["", "[constants]", *(f"{name} = {v:g}" for name, v in card.constants.items())]
    return "\n".join([*lines, *tables_as_toml(card.fit, spreads), ""])


def _all_but(named: Sequence[str], architecture: str) -> dict[Key, float]:
    fit = fits.parse((fits.FOLDER / f"{architecture}.toml").read_text("utf-8"))
    return {
        (table, entry, name): value
        for table in fits.TABLES
        for entry, numbers in getattr(fit, table).items()
        for name, value in numbers._asdict().items()
        if not f"{table} {entry}".startswith((*named,))
    }


def main() -> None:
    for architecture, gpus in ARCHITECTURES.items():
        timed = [each for gpu in gpus for each in timings(gpu)]
        held = _HELD | (_all_but(sys.argv[1:], architecture) if sys.argv[1:] else {})
        cards = fit_architecture({gpu: blank_card(gpu) for gpu in gpus}, timed, held)
        text = as_toml(cards[gpus[0]], _spreads(cards, timed), len(timed))
        files.write(fits.FOLDER / f"{architecture}.toml", text)


if __name__ == "__main__":
    main()
