"""Which ways of training a model fit a card at one sequence length, and which is fastest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from perfcore.findings import Finding, listed
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.findings import TIGHT_SHARE, with_remedies
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import USUAL_RANK, Setup

MOST_BATCH = 64
_NOTED_RATIO = 0.995
SEARCHED: dict[str, Sequence[Any]] = {
    "lora_rank": (0, USUAL_RANK),
    "base": ("bf16", "nf4", "stored"),
    "precision": ("autocast", "half"),
    "compiled": (False, True),
    "checkpointing": (False, True),
    "fused_loss": (False, True),
    "optimizer": ("adamw", "adamw_8bit"),
}
_ON_BASE = {"bf16": "LoRA", "nf4": "QLoRA", "stored": "LoRA on the checkpoint"}
METHODS = ("Full fine-tuning", *_ON_BASE.values())
_PRECISIONS = {"half": "16-bit precision", "master": "a master copy"}


def method(setup: Setup) -> str:
    return _ON_BASE[setup.base] if setup.lora_rank else METHODS[0]


def options(setup: Setup) -> list[str]:
    """What it does beyond its method, in words."""
    named = {
        _PRECISIONS.get(setup.precision, setup.precision): not setup.lora_rank,
        "torch.compile": setup.compiled,
        "checkpointing": setup.checkpointing,
        "a fused loss": setup.fused_loss,
        "8-bit AdamW": setup.optimizer != "adamw",
    }
    return [name for name, is_on in named.items() if is_on]


def _candidates(start: Forecast, held: Mapping[str, Sequence[Any]]) -> list[Forecast]:
    """Unless asked, not LoRA on fp32 weights, nor compiled code on a card that Triton lacks."""
    axes = (
        SEARCHED | ({} if start.setup.capability >= (8, 0) else {"compiled": (False,)}) | {**held}
    )
    found = (start.under(**dict(zip(axes, each, strict=True))) for each in product(*axes.values()))
    return [
        each
        for each in found
        if not conflict(each.model, each.style, each.setup)
        and ("precision" in held or not each.setup.lora_rank or each.setup.precision == "half")
    ]


def _at_best_batch(forecast: Forecast) -> Forecast:
    """The largest power of two that leaves room for fragmentation, or else one sequence."""
    most = min(forecast.largest_batch_in(int(TIGHT_SHARE * forecast.capacity_bytes)), MOST_BATCH)
    return forecast.under(batch=1 << max(most, 1).bit_length() - 1)


def order(forecast: Forecast) -> tuple[bool, float]:
    """Those that fit, the fastest first, and then the others, the nearest first."""
    fits = forecast.fits
    return not fits, -forecast.ranked_tokens_per_s if fits else forecast.memory.total_bytes


def ranked(
    start: Forecast,
    held: Mapping[str, Sequence[Any]],
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> list[Forecast]:
    """`held` has the only values to try for some settings. `start` has those never searched."""
    candidates, orders = _candidates(start, held), []
    for done, each in enumerate(candidates):
        progress(done, len(candidates))
        each = each if "batch" in held else _at_best_batch(each)
        orders.append((order(each), done, each))
    return [each for *_, each in sorted(orders)]


def best_of_each(forecasts: Iterable[Forecast]) -> list[Forecast]:
    """The first of each method."""
    best: dict[str, Forecast] = {}
    for each in forecasts:
        best.setdefault(method(each.setup), each)
    return list(best.values())


def _finding(best: Forecast, *, advises: bool) -> Finding:
    setup, peak_bytes = best.setup, best.memory.total_bytes
    figures = {"peak_bytes": peak_bytes, "batch": setup.batch}
    figures |= {"excess_bytes": peak_bytes - best.capacity_bytes}
    how = listed([*options(setup), "a batch of {batch}"])
    if best.fits:
        text = f"**{{subject}}** reaches {{tokens_per_s}} tokens/s in {{peak_bytes}}, with {how}."
        text += " That only just fits." * (peak_bytes > TIGHT_SHARE * best.capacity_bytes)
        rate = {"tokens_per_s": best.ranked_tokens_per_s, "own_tokens_per_s": best.tokens_per_s}
        if best.ranked_tokens_per_s < _NOTED_RATIO * best.tokens_per_s:
            text += (
                " The casts that peft skips on quantized layers would make that "
                "{own_tokens_per_s}, but no GPU has confirmed this gain, so it is not counted."
            )
        return Finding(method(setup), "fits", None, text, figures | rate)
    text = f"**{{subject}} does not fit**: with {how} it is still {{excess_bytes}} over."
    finding = Finding(method(setup), "does not fit", None, text, figures)
    return with_remedies(finding, best) if advises else finding


def verdicts(forecasts: Sequence[Forecast]) -> list[Finding]:
    """One for each method. If none fits, the nearest says what would."""
    return [_finding(each, advises=each is forecasts[0]) for each in best_of_each(forecasts)]
