"""The results that `vllm bench serve --save-result` writes, and a plan's error against them.

A file holds one JSON object or, after `--append-result`, one on each line. It has the load and the
timings, and says nothing of the cards or the engine's settings.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from typing import Any

from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.findings import Finding

MAX_BYTES = 200_000_000  # --save-detailed keeps every token's time and text
MAX_RUNS = 500
# Each figure that a run measures, and the name of the prediction's error against it.
MEASURED = {"ttft_s": "ttft_error", "tpot_s": "tpot_error", "tokens_per_s": "throughput_error"}

_MOST_TOKENS, _LARGEST = 2**24, 1e15
_HINT = "give a file that `vllm bench serve --save-result` wrote"


@dataclass(frozen=True)
class BenchRun:
    name: str  # this and the next may be any text
    model_id: str | None
    load: Mapping[str, Any]  # the settings that describe it
    measured: Mapping[str, float | None]  # the means of `MEASURED`
    notes: tuple[str, ...]


def _objects(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        try:
            found, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not JSON, or is cut short; {_HINT}") from None
        except (RecursionError, ValueError):
            raise InputError(f"it is nested too deeply or has too long a number; {_HINT}") from None
        yield from found if isinstance(found, list) else [found]


def _number(result: Mapping[str, Any], key: str) -> float | None:
    """None where it is absent, 0, NaN or unlimited, which vLLM writes as "inf"."""
    value = result.get(key)
    try:
        number = 0 if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1
    if number < 0 or isinstance(value, bool) or _LARGEST < number < math.inf or 0 < number < 1e-9:
        raise InputError(f"{key} must be a number that is not negative, got {quoted(value)}")
    return number if 0 < number < math.inf else None


def _detailed_s(result: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """The means from the arrays of `--save-detailed`. A failed request has no output."""
    try:
        requests = zip(result["ttfts"], result["itls"], result["output_lens"], strict=True)
        done = [(float(ttft_s), sum(gaps_s), n) for ttft_s, gaps_s, n in requests if n]
        tpots_s = [decode_s / (tokens - 1) for _, decode_s, tokens in done if tokens > 1]
        means = {"ttfts": fmean(each[0] for each in done), "itls": fmean(tpots_s or [0])}
    except (KeyError, TypeError, ValueError, OverflowError):
        return None, None
    return _number(means, "ttfts"), _number(means, "itls")


def _run(result: Any, name: str) -> BenchRun:
    if isinstance(result, dict) and {"benchmark", "metric"} <= result.keys():
        raise InputError("it is the .pytorch.json copy, without the load; give the file beside it")
    for key in ("completed", "total_input_tokens", "total_output_tokens"):
        if not isinstance(result, dict) or key not in result:
            raise InputError(f"it has no {key}; {_HINT} for a model that generates text")
    if not (completed := _number(result, "completed")):
        raise InputError("no request of it completed")
    load: dict[str, Any] = {"request_rate": _number(result, "request_rate")}
    for side in ("input", "output"):
        tokens = round((_number(result, f"total_{side}_tokens") or 0) / completed)
        if not 1 <= tokens <= _MOST_TOKENS:
            raise InputError(f"total_{side}_tokens makes {tokens:,} tokens a request")
        load[f"{side}_tokens"] = tokens
    sent = max(_number(result, "num_prompts") or completed, 1)
    limit = _number(result, "max_concurrency")
    # With neither a limit nor a rate, every request is sent at once.
    clients = math.ceil(min(limit or sent, sent)) if limit or not load["request_rate"] else None
    load |= {
        "concurrency": clients,
        "requests_per_client": round(max(1, sent / (clients or sent)), 2),
    }

    means_ms = (_number(result, f"mean_{what}_ms") for what in ("ttft", "tpot"))
    times_s = [ms / 1e3 if ms else s for ms, s in zip(means_ms, _detailed_s(result), strict=True)]
    if not any(times_s):
        raise InputError("it has neither mean_ttft_ms nor mean_tpot_ms; see --percentile-metrics")
    measured = dict(zip(MEASURED, (*times_s, _number(result, "output_throughput")), strict=True))
    notes = []
    if completed < sent:
        notes.append(f"{name}: only {completed:,.0f} of {sent:,.0f} requests completed.")
    if result.get("ramp_up_strategy"):
        notes.append(f"{name}: its rate was ramped up, and the prediction is for a steady load.")
    if load["request_rate"] and result.get("burstiness", 1) != 1:
        notes.append(
            f"{name}: its burstiness is not 1, and the prediction is for Poisson arrivals."
        )
    if result.get("spec_decode_num_drafts"):
        notes.append(f"{name}: it used speculative decoding, which the prediction leaves out.")
    model_id = printable(str(result["model_id"]), 100) if result.get("model_id") else None
    return BenchRun(name, model_id, load, measured, tuple(notes))


def parse(text: str, name: str) -> list[BenchRun]:
    """A refusal completes "cannot read FILE: ..."."""
    results = list(islice(_objects(text), MAX_RUNS + 1))
    if not 0 < len(results) <= MAX_RUNS:
        raise InputError(
            f"it has more than {MAX_RUNS} runs" if results else f"it is empty; {_HINT}"
        )
    runs, name = [], printable(name, 100)
    for number, result in enumerate(results, 1):
        try:
            runs.append(_run(result, f"{name}, run {number}" if results[1:] else name))
        except InputError as error:
            raise InputError(f"run {number}: {error}" if results[1:] else str(error)) from None
    return runs


def compared(figures: Mapping[str, Any], measured: Mapping[str, float | None]) -> dict[str, Any]:
    """Each measurement, and the predicted figure's error against it."""
    fields: dict[str, Any] = {}
    for name, value in measured.items():
        error = figures[name] / value - 1 if figures[name] and value else None
        fields |= {f"measured_{name}": value, MEASURED[name]: error}
    return fields


def errors(rows: Sequence[Mapping[str, Any]]) -> Finding | None:
    """Over the rows that `compared` has added to."""
    finding = Finding("The prediction", "error")
    for name, how, average in (("tpot", "mean", fmean), ("ttft", "median", median)):
        if found := [abs(e) for row in rows if (e := row.get(f"{name}_error")) is not None]:
            figures = {"share": average(found), "runs": len(found), "worst_share": max(found)}
            finding = finding.with_detail(
                f"{name.upper()}'s {how} error is {{{name}_share}} over "
                f"{{{name}_runs:measured run}}, and {{{name}_worst_share}} at worst.",
                **{f"{name}_{key}": value for key, value in figures.items()},
            )
    return finding if finding.detail else None
