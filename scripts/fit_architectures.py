"""Fit each architecture to public timings: `python scripts/fit_architectures.py FOLDER [NAME ...]`.

FOLDER holds the files that docs/development.md describes. An architecture starts from its parent's
fit, scaled by the datasheets, and what its timings bear on is then fitted as scripts/fit_kernels.py
fits, from round values. A third of the rows is held out, for benchmarks/cards.py.
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fit_kernels import Key, Timed, fit_numbers, keys_of, tables_as_toml, with_values

from perfcore import files
from perfcore.calibration import public
from perfcore.calibration.fitting import log_error
from perfcore.costmodel import fits, scaling
from perfcore.costmodel.card import Card
from perfcore.costmodel.fits import HOPPER, TimedCard
from perfcore.costmodel.predict import kernel_timing
from perfcore.hardware import catalogue

# Each architecture's parent, and its timed cards. Its constants describe the first.
ARCHITECTURES = {
    HOPPER: (HOPPER, ["h100-sxm"]),
    "ampere": (HOPPER, ["a100-sxm-80gb", "a100-pcie-40gb"]),
    "ada": (HOPPER, ["l40s", "l4"]),
    "blackwell": (HOPPER, ["b200"]),
    "volta": ("ampere", ["v100-pcie-32gb"]),
    "turing": ("ada", ["t4"]),  # for its GDDR6 and its low power limit
    "rtx-blackwell": ("ada", ["rtx-pro-6000-server"]),
}
_KINDS = ("bf16", "fp32", "fp8", "fp4", "attention")  # in the order in which they are fitted
_ALIKE = {"bf16": ("fp16", "tf32")}  # dtypes that are taken to reach the same share of their peaks
_TILE_RATES = ("tile_load_bytes_per_cycle", "tile_store_bytes_per_cycle")
_LEAST_DRAM_SHARE = 0.85  # of the datasheet's; a kernel that reads more slowly has other limits
_TOLERANCE = 2e-3  # of the loss: these timings are too noisy for a closer fit to mean anything
# The numbers that each kind of row can tell, where it cannot tell them all. The others keep their
# values. The fp32 rows are all large, and vLLM's attention also writes the cache.
_FREE = {
    "fp32": ("tail_share", "overlap", "power_overlap", "reread_passes"),
    "attention": ("score_cycles", "diagonal_keys", "latency_cycles", "tail_share"),
}
_SHARES = ("load_share", "store_share")  # in bf16, the card's own two rates stand for these


def _bare(gpu: str) -> Card:
    sheet = catalogue.by_key(gpu)
    return Card(sheet.as_device(), sheet, None, sheet.l2_bytes or 1)


def _start(architecture: str, parent: str, gpu: str, folder: Path) -> Card:
    card = scaling.from_fit(_bare(gpu), by_ceilings=False, fit=fits.named(parent))
    card = replace(card, spreads=defaultdict(lambda: 1.0))
    fit = replace(card.fit, gpu=gpu, architecture=architecture, cards={})
    if architecture == HOPPER:  # as our own timings gave it, and as our timer runs
        return replace(card, fit=fit, constants=fit.constants, warm_activations=False)
    # No public timing compares bursts with sustained load.
    card = card.with_constants({"sustained_share": fits.named(HOPPER).constants["sustained_share"]})
    if rates := public.read_bytes_per_s(folder, gpu):
        best = max(*rates, _LEAST_DRAM_SHARE * catalogue.by_key(gpu).bandwidth_bytes_per_s)
        card = card.with_constants({"dram_bytes_per_s": best, "dram_read_bytes_per_s": best})
    return replace(card, fit=fit)


def _free_constants(card: Card, kind: str, variant: str) -> dict[str, float]:
    """Each with the most that it could be."""
    assert card.sheet
    if kind == "attention":
        return {f"{variant}_forward_share": 1.2}
    if card.fit.architecture == HOPPER:
        return {}
    rate = {f"{kind}_flops_per_s": card.sheet.peak_flops_per_s[kind]}
    widest = 256.0 if card.has_tma else 64.0  # bytes a cycle; TMA loads once for several SMs
    return rate | dict(zip(_TILE_RATES, (widest, 64.0), strict=True)) if kind == "bf16" else rate


def _fit_kind(card: Card, rows: Sequence[public.PublicTiming]) -> tuple[Card, str, float]:
    """The card with these rows' kernels and constants fitted, their family, and its 90% range."""
    gpu, kind, name, variant, *_ = rows[0]
    timed = [Timed(gpu, name, row.cost(card.device), row.time_s, 1) for row in rows]
    most = _free_constants(card, kind, variant)
    users: dict[Key, list[int]] = defaultdict(list)
    held: dict[Key, float] = {}
    for index, each in enumerate(timed):
        for key in [*keys_of(each, card), *(("constants", gpu, constant) for constant in most)]:
            table, entry, field = key
            # These rows are aligned, or nearly, and L2 is met as on Hopper.
            if table in ("alignment", "memory") or entry in ("load4", "load2", "gemv"):
                continue
            if table != "constants" and field not in _FREE.get(kind, (field,)):
                held[key] = getattr(getattr(card.fit, table)[entry], field)
            elif field != "paging_share" and not (kind == "bf16" and field in _SHARES):
                users[key].append(index)
    if kind == "fp32":  # what holds it back is then the card's rate, which a sibling's power lifts
        held["gemm", "fp32", "math_share"] = 1.05
    at_most = {gpu: card.with_constants(most)}
    fitted = with_values(at_most, held | fit_numbers(at_most, timed, users, held, _TOLERANCE))
    sizes = [abs(log_error(each.cost, each.time_s, fitted[gpu])) for each in timed]
    family = kernel_timing(timed[0].cost.kernels[-1], fitted[gpu]).family
    spread = round(math.exp(statistics.quantiles(sizes, n=10)[-1]), 2)
    return _carried_over(fitted[gpu], kind, variant), family, spread


def _carried_over(card: Card, kind: str, variant: str) -> Card:
    """What follows from a fitted constant for those that no public timing covers."""
    assert card.sheet
    new, peaks = dict(card.constants), card.sheet.peak_flops_per_s
    for dtype in _ALIKE.get(kind, ()):
        new[f"{dtype}_flops_per_s"] = new[f"{kind}_flops_per_s"] * peaks[dtype] / peaks[kind]
    if kind == "attention":
        share, usual = new[f"{variant}_forward_share"], fits.named(HOPPER).constants
        back = share * usual[f"{variant}_backward_share"] / usual[f"{variant}_forward_share"]
        for backend in (variant,) if card.has_tma else ("flash", "cudnn", "triton"):
            new |= {f"{backend}_forward_share": share, f"{backend}_backward_share": back}
    if kind == "bf16":  # no kernel reads L2 faster than a GEMM's tiles do
        loads = new["tile_load_bytes_per_cycle"] * new["clock_hz"] * card.sm_count
        new["l2_bytes_per_s"] = min(new["l2_bytes_per_s"], loads)
    return replace(card, constants=new)


def _with_unfitted_kernels(card: Card) -> Card:
    """No public row is misaligned or runs our kernels, so those follow by reasoning.

    Narrow loads and stores take the cycles that they take on Hopper, and feed the older matrix
    instruction. A card with no other reaches nearly its full rate, and so loses much less.
    """
    hopper, constants, gemm = scaling.reference(fits.named(HOPPER)), card.constants, {}

    def flops_per_cycle(of: Card) -> float:
        return of.flops_per_s["fp16"] / of.sm_count / of.constants["clock_hz"]

    for name in ("load4", "load2"):
        own = hopper.fit.gemm[name]
        math_share = own.math_share * flops_per_cycle(hopper) / flops_per_cycle(card)
        store_share = own.store_share * hopper.constants[_TILE_RATES[1]] / constants[_TILE_RATES[1]]
        gemm[name] = own._replace(
            math_share=round(min(math_share, 0.9), 2), store_share=round(min(store_share, 1), 2)
        )
    attention = dict(card.fit.attention)
    for backend in ("triton",) if card.has_tma else ("triton", "cudnn"):
        attention[f"{backend}_forward"] = attention["flash_forward"]
    return replace(card, fit=replace(card.fit, gemm={**card.fit.gemm, **gemm}, attention=attention))


def fit_architecture(architecture: str, folder: Path) -> fits.Fit:
    parent, gpus = ARCHITECTURES[architecture]
    every = [*public.matmuls(folder), *public.prefills(folder)]
    card, spreads = _start(architecture, parent, gpus[0], folder), dict(fits.named(HOPPER).spreads)
    fit, timed_cards = card.fit, {}
    for gpu in gpus:
        if gpu != gpus[0]:
            card = scaling.from_fit(_bare(gpu), by_ceilings=False, fit=fit)
        families = []
        own: dict[str, float] = {}
        for kind in ("fp8",) if architecture == HOPPER else _KINDS:
            rows = [r for r in every if (r.gpu, r.kind) == (gpu, kind) and not r.held_out]
            if rows:
                card, family, spread = _fit_kind(card, rows)
                spreads[family] = spread
                families.append(family)
                names = _free_constants(card, kind, rows[0].variant)
                own |= {name: card.constants[name] for name in names}
        timed_cards[gpu] = TimedCard(families, own)
        constants = card.constants
        if gpu != gpus[0]:  # the first card takes this one's rates, scaled
            back = scaling.scaled(card, _bare(gpus[0]), by_ceilings=False).constants
            constants = {**fit.constants, **{name: back[name] for name in own}}
        fit = replace(card.fit, constants=constants, spreads=spreads, cards=dict(timed_cards))
    if architecture == HOPPER:
        return fit
    return _with_unfitted_kernels(scaling.reference(fit)).fit


def as_toml(fit: fits.Fit, base: fits.Fit) -> str:
    """Only the entries that differ from `base`'s."""

    def changed(mine: Mapping[str, object], theirs: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in mine.items() if theirs.get(name) != value}

    lines = [
        "# Written by scripts/fit_architectures.py. docs/development.md credits its sources.",
        "",
    ]
    lines += [f'gpu = "{fit.gpu}"', f'architecture = "{fit.architecture}"']
    if fit.architecture != HOPPER:
        lines += ["", "[constants]", *(f"{name} = {v:.4g}" for name, v in fit.constants.items())]
    for gpu, (families, constants) in fit.cards.items():
        numbers = ", ".join(f"{name} = {value:.4g}" for name, value in constants.items())
        lines += ["", f"[cards.{gpu}]", f"families = {json.dumps(families)}"]
        lines += [f"constants = {{ {numbers} }}"]
    tables: dict[str, Any] = {
        table: changed(getattr(fit, table), getattr(base, table)) for table in fits.TABLES
    }
    spreads = {name: each for name, each in fit.spreads.items() if base.spreads.get(name) != each}
    return "\n".join([*lines, *tables_as_toml(replace(fit, **tables), spreads), ""])


def main(folder: Path, chosen: Sequence[str]) -> None:
    for architecture in chosen or ARCHITECTURES:
        fit, base = fit_architecture(architecture, folder), fits.named(HOPPER)
        name = architecture
        if architecture == HOPPER:
            paths = (fits.OPERATORS, fits.FOLDER / f"{HOPPER}.toml")
            name, base = "hopper-vllm", fits.parse(*(path.read_text("utf-8") for path in paths))
        files.write(fits.FOLDER / f"{name}.toml", as_toml(fit, base))
        fits.named.cache_clear()


if __name__ == "__main__":
    if len(sys.argv) < 2 or not {*sys.argv[2:]} <= ARCHITECTURES.keys():
        sys.exit(f"{__doc__}\nThe names are {', '.join(ARCHITECTURES)}.")
    main(Path(sys.argv[1]), sys.argv[2:])
