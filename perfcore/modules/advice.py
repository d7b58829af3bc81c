"""What would make a step faster, and the largest batch that fits."""

from collections.abc import Iterator
from contextlib import suppress

from perfcore.costmodel.card import Card
from perfcore.costmodel.steps.changes import misaligned_sizes
from perfcore.costmodel.steps.operations import total_bytes
from perfcore.errors import InputError
from perfcore.modules.results import Advice, Follow, ModelRow
from perfcore.modules.setup import Setup, as_on, batch_name
from perfcore.results.types import Params


def predict_step(follow: Follow, params: Params, setup: Setup, card: Card) -> ModelRow:
    if reason := card.device.lacks(setup.compute_dtype):
        raise InputError(reason)
    return ModelRow(params, setup, card, follow(params, as_on(card.device.capability, setup)))


def largest_batch(follow: Follow, row: ModelRow) -> int | None:
    """Memory at each operation is linear in the batch, so a second size gives every other."""
    if (name := batch_name(row.params)) is None or type(batch := row.params[name]) is not int:
        return None
    if row.recording.is_cut_short:
        return None
    other = max(2 * batch, 2)
    try:
        here, there = (
            total_bytes(row.recording),
            total_bytes(
                follow(row.params | {name: other}, as_on(row.card.device.capability, row.setup))
            ),
        )
    except InputError:
        return None
    if len(here) != len(there):  # it takes another path there
        here, there = [max(here, default=0)], [max(there, default=0)]
    room_bytes = row.card.device.capacity_bytes
    if any(a > room_bytes and b <= a for a, b in zip(here, there, strict=True)):
        return 0
    limits = [
        batch + (room_bytes - a) * (other - batch) // (b - a)
        for a, b in zip(here, there, strict=True)
        if b > a
    ]
    return max(min(limits), 0) if limits else None


def _candidates(row: ModelRow) -> Iterator[str]:
    """The changes that have something to work on."""
    operations, setup, device = row.recording.operations, row.setup, row.card.device
    names = {each.name for each in operations}
    convolutions = (each.call for each in operations if each.name == "convolution")
    applies = {
        "channels_last": any(len(call.tensor(1).sizes) > 3 for call in convolutions),
        "compile": not any(each.compiled for each in operations),
        "cuda_graphs": device.is_gpu,
        "bf16": setup.dtype == "fp32" and device.is_gpu and not device.lacks("bf16"),
        "fused_attention": {"bmm", "_softmax"} <= names,
        "fused_optimizer": setup.train and setup.optimizer in ("adamw", "sgd"),
        "checkpointing": setup.train,
        "padding": any(map(misaligned_sizes, operations)),
        "larger_batch": batch_name(row.params) is not None,
    }
    return (name for name, does in applies.items() if does and name not in setup.changes)


def _softmaxes(row: ModelRow) -> int:
    return sum(each.name == "_softmax" for each in row.recording.operations)


def advise(follow: Follow, row: ModelRow) -> list[Advice]:
    """Each change that applies, losses too, and the two best together. The largest gain first."""

    def tried(*changes: str) -> Iterator[Advice]:
        with suppress(InputError):  # the model cannot take this change
            after = predict_step(follow, row.params, row.setup.with_changes(changes), row.card)
            is_idle = changes == ("fused_attention",) and _softmaxes(after) == _softmaxes(row)
            is_whole = not after.recording.is_cut_short and len(after.unpriced) <= len(row.unpriced)
            if after.predicted_s and is_whole and not is_idle:
                yield Advice(changes, row, after)

    def ranked(advice: list[Advice]) -> list[Advice]:
        return sorted(advice, key=lambda each: (row.fits > each.after.fits, each.predicted_s))

    if row.recording.is_cut_short:  # a gain on a part of the step says nothing of the whole
        return []
    advice = ranked([each for name in _candidates(row) for each in tried(name)])
    gains = [each for each in advice if each.verdict == "faster" and each.change != "larger_batch"]
    if len(gains) > 1:
        both = tried(*Setup(True, changes=(gains[0].change, gains[1].change)).changes)
        advice += [each for each in both if 1.05 * each.predicted_s < gains[0].predicted_s]
    return ranked(advice)
