"""What each chart of a model's step means. Only the figures `name` and `names` hold users' text."""

from collections.abc import Sequence
from typing import Any

from perfcore.costmodel.roofline import ridge_flops_per_byte
from perfcore.costmodel.steps.operations import MEMORY_KINDS
from perfcore.findings import Finding, faster
from perfcore.modules.results import Advice, ModelRow, Part
from perfcore.ui.your_model.charts import TIME, Quantity, roof, title, total_bytes
from perfcore.ui.your_model.layer_groups import OUTSIDE, label, lacks_layers, layer_groups

_NOTABLE_MISS_SHARE = 0.03  # of the measured kernel time
_HOST_BOUND_RATIO = 1.25  # a measured step that outlasts its kernels by this much has waited
_NOTABLE_RATIO = 1.05
_MOST_NAMES = 3


def limit(row: ModelRow) -> Finding | None:
    """Said only where the host, not the device, sets the step's pace."""
    if not row.card.device.is_gpu:
        return None
    fix = "Faster kernels will not help until there are fewer launches: see the advice."
    if row.time_s and row.kernel_time_s:
        if row.time_s < _HOST_BOUND_RATIO * row.kernel_time_s:
            return None
        return Finding("The step", "host", origin="measured").with_detail(
            "Its kernels fill only {kernel_time_s} of its {time_s}. " + fix,
            kernel_time_s=row.kernel_time_s,
            time_s=row.time_s,
        )
    predicted = (each.with_detail(fix) for each in row.findings if each.cause == "host")
    return next(predicted, None)


def partial(row: ModelRow) -> Finding | None:
    if not row.partial:
        return None
    names = list(dict.fromkeys(each.name for each in row.unpriced))
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return Finding("The prediction", "partial").with_detail(
        "The predicted totals are partial: they cannot account for {names}" + more + ".",
        names=names[:_MOST_NAMES],
    )


def _subject(name: str) -> str:
    return "the work outside any layer" if name == OUTSIDE else "{name}"


def _largest(named: Sequence[tuple[str, Part]], quantity: Quantity) -> Finding | None:
    """By the profile, where there is one."""
    is_measured = quantity is TIME and any(part.time_s for _, part in named)
    sizes = [(part.time_s or 0.0) if is_measured else quantity.of(part) for _, part in named]
    if not any(sizes):
        return None
    name, part = named[sizes.index(max(sizes))]
    share = max(sizes) / sum(sizes)
    found = Finding(name, "largest", share, origin="measured" if is_measured else "predicted")
    said = f"{_subject(name)} has the largest share of the {quantity.what}, {{share}}"
    if quantity is TIME and part.roofline_s:
        said += ". It takes {time_s}, and the roofline allows {roofline_s}"
    figures = {"time_s": max(sizes), "roofline_s": part.roofline_s}
    return found.with_detail(f"{said}.", name=name, share=share, **figures)


def _worst_miss(named: Sequence[tuple[str, Part]]) -> Finding | None:
    if not (total_s := sum(part.time_s or 0 for _, part in named)):
        return None
    name, part = max(named, key=lambda each: abs((each[1].time_s or 0) - each[1].predicted_s))
    if abs((part.time_s or 0) - part.predicted_s) < _NOTABLE_MISS_SHARE * total_s:
        said = "No bar is further from its point than {share} of the kernel time."
        return Finding(name, "agrees").with_detail(said, share=_NOTABLE_MISS_SHARE)
    said = f"The prediction is furthest off for {_subject(name)}: {{predicted_s}}, against "
    said += "{time_s} in the profile." if part.time_s else "no kernel of its own in the profile."
    figures = {"predicted_s": part.predicted_s, "time_s": part.time_s}
    return Finding(name, "miss").with_detail(said, name=name, **figures)


def _of_parts(named: Sequence[tuple[str, Part]], quantity: Quantity) -> list[Finding | None]:
    return [_largest(named, quantity), _worst_miss(named) if quantity is TIME else None]


def of_layers(row: ModelRow, quantity: Quantity = TIME) -> list[Finding | None]:
    groups = layer_groups(layers := row.layers, quantity.field)
    found = _of_parts([(label(each), each) for each in groups], quantity)
    if quantity is TIME and lacks_layers(layers):
        said = "The profile cannot tell this step's layers apart, so compare by operator."
        found.append(Finding("The profile", "no layers", detail=said))
    return found


def of_operators(row: ModelRow, quantity: Quantity = TIME) -> list[Finding | None]:
    return _of_parts([(each.name, each) for each in row.operators], quantity)


def of_roofline(row: ModelRow) -> Finding | None:
    top, operators = roof(row), [part for part in row.operators if part.calls]
    is_measured = any(part.time_s for part in operators)
    times_s = [(part.time_s or 0.0) if is_measured else part.predicted_s for part in operators]
    if not (top.peak_flops_per_s and any(times_s)):
        return None
    dtype, peak = next(iter(top.peak_flops_per_s.items()))
    ridge = ridge_flops_per_byte(peak, top.bandwidth_bytes_per_s)
    left = (part.flops < ridge * part.traffic_bytes for part in operators)
    share = sum(s for s, is_left in zip(times_s, left, strict=True) if is_left) / sum(times_s)
    cause, cure = "memory-bound", "Moving fewer bytes, as fusion does, matters most."
    if share < 0.5:
        cause, cure = "compute-bound", "The rest is compute-bound, and gains little from fusion."
    return Finding(
        "The step", cause, share, origin="measured" if is_measured else "predicted"
    ).with_detail(
        "{share} of the kernel time is in memory-bound operators: copies, and those left of the "
        "{dtype} ridge at {ridge} FLOP per byte. " + cure,
        share=share,
        dtype=dtype,
        ridge=ridge,
    )


def peak_moment(row: ModelRow) -> dict[str, Any]:
    return max(row.memory, key=total_bytes)


def of_memory(row: ModelRow) -> Finding | None:
    if not row.operations:
        return None
    peak = peak_moment(row)
    kind = max(MEMORY_KINDS, key=lambda kind: peak[f"{kind}_bytes"])
    share = peak[f"{kind}_bytes"] / row.predicted_memory_bytes
    when = f"the {peak['phase']} pass, " + ("at {name}" if peak["layer"] else OUTSIDE)
    when = "the optimizer's step" if peak["phase"] == "optimizer" else when
    return Finding(kind, "peak", share, origin="predicted").with_detail(
        f"memory peaks at {{peak_bytes}} in {when}, and {{share}} of that is {{kind}}.",
        peak_bytes=row.predicted_memory_bytes,
        name=peak["layer"],
        share=share,
        kind="optimizer state" if kind == "optimizer" else kind,
    )


def of_fit(row: ModelRow) -> Finding | None:
    """Whether it fits, and the largest batch that does, where either is worth a word."""
    too_large = (each for each in row.findings if each.cause == "capacity")
    found, batch = next(too_large, Finding("The step", "fits")), row.largest_batch
    if batch is None:
        return None if row.fits else found
    said = "The largest batch that fits is {batch}." if batch else "Not even a batch of 1 fits."
    return found.with_detail(said, batch=batch)


def of_change(advice: Advice) -> Finding:
    """What is predicted of one change."""
    found, before, after = advice.finding, advice.before, advice.after
    if advice.verdict == "no gain":
        return Finding(advice.change, advice.verdict).with_change(
            found.change + ": no gain is predicted"
        )
    if advice.verdict in ("saves memory", "does not fit"):
        said = ": predicted peak memory goes from {before_bytes} to {after_bytes}"
        said += ", which does not fit" if not after.fits else ""
        said += ", and the step from {before_s} to {after_s}" if after.fits else ""
        return Finding(advice.change, advice.verdict).with_change(
            found.change + said,
            before_bytes=before.predicted_memory_bytes,
            after_bytes=after.predicted_memory_bytes,
            before_s=before.predicted_s,
            after_s=advice.predicted_s,
        )
    return found


def of_trial(advice: Advice) -> Finding | None:
    """What trying a change showed."""
    if not (measured := advice.after.measurement):
        return None
    found = Finding(advice.change, measured.status, origin="measured")
    if not (measured.ok and advice.time_s):
        said = "its output differs from the original's" if measured.status == "wrong_result" else ""
        return found.with_detail(
            f"{said or 'it could not be run'}: {{name}}.", name=measured.reason or measured.status
        )
    if advice.speedup:
        said = "{gain}, from {before_s} to {after_s}."
        gain = faster(advice.speedup)
        found = found.with_detail(said, gain=gain, before_s=advice.before.time_s)
    else:
        found = found.with_detail("{after_s}.")
    found = found.with_detail(
        "Peak memory is {peak_bytes}." * bool(advice.after.peak_memory_bytes),
        after_s=advice.time_s,
        peak_bytes=advice.after.peak_memory_bytes,
    )
    if measured.check_error is None:
        return found.with_detail("Its output was not compared with the original's.")
    how = ", with a relative error of {error:.1e}." if measured.check_error else " exactly."
    said = f"Its output matches the original's{how}"
    return found.with_detail(said, error=measured.check_error)


def of_advice(row: ModelRow) -> Finding:
    """Which change to make, and which not to. One that has been tried counts as it was measured."""

    def speedup(advice: Advice) -> float:
        return 0.0 if advice.after.status != "ok" else advice.speedup or advice.predicted_speedup

    if row.recording.is_cut_short:
        return Finding("The step", "partial", detail="Advice needs a step that is followed whole.")
    fitting = [each for each in row.advice if each.after.fits]
    if not row.fits:
        said = "It fits with {changes:or}." if fitting else "No change on offer makes it fit."
        return Finding("The step", "fit").with_detail(said, changes=[*map(title, fitting)])
    found = Finding("The step", "no gain", detail="No change on offer makes the step faster.")
    if gains := [each for each in fitting if speedup(each) > _NOTABLE_RATIO]:
        best = max(gains, key=speedup)
        found = Finding(best.change, "largest gain").with_detail(
            "The largest gain is from {change}: {origin} {gain}.",
            change=title(best),
            origin="measured" if best.speedup else "predicted",
            gain=faster(speedup(best)),
        )
    losses = [
        title(each)
        for each in fitting
        if speedup(each) * _NOTABLE_RATIO < 1 and each.verdict != "saves memory"
    ]
    return found.with_detail("Leave out {losses}.", losses=losses) if losses else found
