"""`perfcore model`: a model's size, cache and FLOPs, and whether it fits a card."""

import argparse
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from perfcore import units
from perfcore.cli import output
from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param
from perfcore.hardware import catalogue, local
from perfcore.llm.blocks import Experts, GroupedAttention, LatentAttention, Mlp, Recurrent
from perfcore.llm.configs import hub, load
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.report import DTYPE, Report, report
from perfcore.llm.configs.text import MAX_BYTES

_CONTEXT = Param("context", "Context", 4096, "Tokens in each sequence", low=1, high=MAX_CONTEXT)
_BATCH = Param("batch", "Batch", 1, "Sequences", low=1, high=2**24)
_UNSIZED = f"at most: this is their size in {DTYPE}"


def _values(words: Sequence[str]) -> dict[str, int]:
    params = {param.name: param for param in (_CONTEXT, _BATCH)}
    values = {}
    for word in words:
        name, equals, text = word.lower().partition("=")
        if not equals or name not in params:
            raise InputError(f"expected context=N or batch=N, got {quoted(word)}")
        if name in values:
            raise InputError(f"{name} is given twice")
        values[name] = params[name].parse(text)
    return values


def _card(name: str | None) -> tuple[str, str, int]:
    """Its name in JSON, its name in text, and its memory."""
    if name is None and local.gpus():
        device = local.gpus()[0]
        known = catalogue.identify(device)
        return known.key if known else device.name, device.name, device.memory_bytes
    sheet = catalogue.by_key(catalogue.DEFAULT_GPU if name is None else name)
    return sheet.key, sheet.label, sheet.memory_bytes


def find_model(source: str) -> LoadedModel:
    """A path comes before a preset, and a mistyped path is not sent to the Hub."""
    if source == "-":
        return load.from_text(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    path = Path(source)
    exists = os.path.exists  # unlike Path's, it does not raise on a name that is too long
    if source.strip().lower() in load.presets() and not exists(path / "config.json"):
        return load.from_path(path) if path.is_file() else load.from_preset(source)
    is_json = source.lower().endswith(".json")
    if "://" in source or (hub.parse_name(source) and not is_json and not exists(path.parent)):
        return load.from_hub(source)
    if is_json or "/" in source or exists(source):
        return load.from_path(path)
    raise InputError(f"{quoted(source)} is no file, folder or preset; {load.preset_hint(source)}")


def _block_name(block: GroupedAttention | LatentAttention | Recurrent | Mlp | Experts) -> str:
    match block:
        case GroupedAttention():
            window = f", window {block.window:,}" if block.window else ""
            return (
                f"attention ({block.heads} heads of {block.head_dim}, {block.kv_heads} KV{window})"
            )
        case LatentAttention():
            return f"latent attention ({block.heads} heads, rank {block.kv_rank:,})"
        case Recurrent():
            return "gated DeltaNet" if block.delta_rule else "Mamba-2"
        case Mlp():
            return f"MLP ({block.hidden:,})"
        case Experts():
            shared = " and a shared MLP" if block.shared else ""
            return f"{block.per_token} of {block.count} experts{shared}"


def _heading(loaded: LoadedModel, figures: Report) -> str:
    lines = [
        f"{loaded.name} ({loaded.family}) context={figures.context} batch={figures.batch}"
        + ("" if loaded.exact else "; not exact, see the notes")
    ]
    for layer, count in Counter(loaded.model.layers if loaded.model else ()).items():
        blocks = [_block_name(block) for block in (layer.mixer, layer.mlp) if block]
        lines.append(f"  {count} × {' + '.join(blocks)}")
    return "\n".join(lines)


def _counts(figures: Report) -> str:
    active, windows = figures.active_parameters, figures.kv_cache_uncapped_bytes
    capped = windows != figures.kv_cache_bytes
    policy = "windowed layers keep only their window" if capped else "every token kept"
    lines = [
        ("parameters", f"{figures.parameters:,}", "tied weights once"),
        ("active parameters", f"{active:,}" if active else units.UNKNOWN, "embeddings included"),
        ("weights", units.size(figures.weight_bytes), figures.weight_format or _UNSIZED),
        ("KV cache", units.size(figures.kv_cache_bytes), f"{DTYPE}, {policy}"),
    ]
    if capped:
        lines.append(("KV cache, uncapped", units.size(windows), "if they kept every token"))
    if figures.recurrent_state_bytes:
        state = units.size(figures.recurrent_state_bytes)
        lines.append(("recurrent state", state, "beside the cache, at any context"))
    lines += [
        ("forward, per token", units.work(figures.forward_flops_per_token), "causal, on average"),
        ("decode, per token", units.work(figures.decode_flops_per_token), "at the full context"),
        ("weights read per step", units.size(figures.decode_weight_bytes), "decoding the batch"),
    ]
    return tabulate(
        lines, tablefmt="plain", colalign=("left", "right", "left"), disable_numparse=True
    )


def _fit(figures: Report, card: str) -> str:
    stored = figures.weight_format or DTYPE
    where = f"Predicted for {card} ({units.size(figures.gpu_memory_bytes)}) in {stored}:"
    if figures.weight_format is None and figures.fits is None:
        return f"Whether it fits {card} is unknown, because the size of its weights is."
    if figures.weight_bytes > figures.gpu_memory_bytes:
        needed_bytes = figures.predicted_peak_bytes or figures.weight_bytes
        cards = math.ceil(needed_bytes / figures.gpu_memory_bytes)
        return f"{where} the weights alone do not fit. It needs at least {cards:,} cards."
    if figures.fits is None:
        return f"{where} the weights fit; whether the cache does is unknown."
    limit = ", the model's limit" if figures.largest_context == figures.max_context else ""
    return (
        f"{where} {'fits' if figures.fits else 'does not fit'}, "
        f"needing a peak of {units.size(figures.predicted_peak_bytes)}.\n"
        f"  largest batch at context {figures.context:,}: {figures.largest_batch:,}\n"
        f"  largest context at batch {figures.batch:,}: {figures.largest_context:,}{limit}"
    )


def model(arguments: argparse.Namespace) -> None:
    values = _values(arguments.values)
    gpu, card, memory_bytes = _card(arguments.gpu)
    loaded = find_model(arguments.source)
    context = values.get("context", min(_CONTEXT.default, loaded.max_context or MAX_CONTEXT))
    figures = report(loaded, context, values.get("batch", _BATCH.default), memory_bytes)
    if arguments.json:
        output.print_json({"gpu": gpu} | asdict(figures))
        return
    parts = [_heading(loaded, figures), _counts(figures), _fit(figures, card)]
    print("\n\n".join(filter(None, [*parts, "\n".join(figures.notices)])))
