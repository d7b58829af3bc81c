"""A model's linear layers under their names in a checkpoint, and the patterns that select them."""

import fnmatch
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from perfcore.errors import InputError, quoted
from perfcore.llm.blocks import Experts, GroupedAttention, LatentAttention, Matrix, Mlp, Recurrent
from perfcore.llm.model import Model

HEAD = "lm_head"

_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_MOST_REPEATS, _MOST_BRANCHES = 5, 12
_TIME_LIMIT_S = 5.0
_LATENT = {
    "Q": "q_proj",
    "Q down": "q_a_proj",
    "Q up": "q_b_proj",
    "K, V down": "kv_a_proj_with_mqa",
    "K, V up": "kv_b_proj",
    "attention output": "o_proj",
}


def without_root(name: str) -> str:
    """`layers.0.mlp`, however the model that holds those layers is nested."""
    return _ROOT.sub("", name).strip(".")


def _mlp(mlp: Mlp, path: str, family: str, stored: int = 1, used: int = 1) -> Iterator[Matrix]:
    names = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for name in names[not mlp.gated : 2]:
        yield Matrix(f"{path}.{name}", mlp.width, mlp.hidden, stored=stored, used=used)
    yield Matrix(f"{path}.{names[2]}", mlp.hidden, mlp.width, stored=stored, used=used)


def _feed_forward(block: Mlp | Experts, family: str) -> Iterator[Matrix]:
    """The first expert stands for them all. Routers are left out, as they are never quantized."""
    path = {"nemotron_h": "mixer", "mixtral": "block_sparse_moe"}.get(family, "mlp")
    if isinstance(block, Mlp):
        yield from _mlp(block, path, family)
        return
    yield from _mlp(block.expert, f"{path}.experts.0", family, block.count, block.per_token)
    if block.shared:
        shared = "shared_expert" if family.startswith("qwen") else "shared_experts"
        yield from _mlp(block.shared, f"{path}.{shared}", family)


def _mixer(block: GroupedAttention | LatentAttention | Recurrent, family: str) -> Iterator[Matrix]:
    path = "linear_attn" if isinstance(block, Recurrent) else "self_attn"
    path = "mixer" if family == "nemotron_h" else path
    if isinstance(block, LatentAttention):
        yield from (replace(m, name=f"{path}.{_LATENT[m.name]}") for m in block.matrices)
        return
    fused, output = block.matrices
    if isinstance(block, GroupedAttention):
        keys = block.kv_heads * block.head_dim
        parts = {"q_proj": fused.outputs - 2 * keys, "k_proj": keys, "v_proj": keys}
    elif not block.delta_rule:
        parts = {"in_proj": fused.outputs}
    elif family == "qwen3_next":
        parts = {"in_proj_qkvz": block.conv_channels + output.inputs, "in_proj_ba": 2 * block.heads}
    else:
        parts = {"in_proj_qkv": block.conv_channels, "in_proj_z": output.inputs}
        parts |= {"in_proj_b": block.heads, "in_proj_a": block.heads}
    yield from (Matrix(f"{path}.{name}", block.width, size) for name, size in parts.items())
    yield replace(output, name=f"{path}.{'out_proj' if isinstance(block, Recurrent) else 'o_proj'}")


def linears_of(model: Model, family: str) -> Iterator[Matrix]:
    """Projections are apart here, as checkpoints store them. A tied head is only a table."""
    for index, layer in enumerate(model.layers):
        mixer = _mixer(layer.mixer, family) if layer.mixer else ()
        mlp = _feed_forward(layer.mlp, family) if layer.mlp else ()
        yield from (replace(m, name=f"layers.{index}.{m.name}") for m in (*mixer, *mlp))
    if not model.tied:
        yield replace(model.head, name=HEAD)


def _expression(pattern: str) -> re.Pattern[str]:
    """A config may come from any viewer, and some expressions take years to match."""
    repeats, branches = len(re.findall(r"[*+?{]", pattern)), pattern.count("|")
    if repeats > _MOST_REPEATS or branches > _MOST_BRANCHES or re.search(r"\)[*+{]", pattern):
        raise InputError(f"the pattern {quoted(pattern)} is too complex")
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        raise InputError(f"{quoted(pattern)} is not a regular expression") from None


class Modules:
    """Modules listed by a part of their path, by a glob, or after `re:` by a regular expression."""

    def __init__(self, patterns: object) -> None:
        if not isinstance(patterns, list) or not all(isinstance(p, str) for p in patterns):
            raise InputError(f"expected a list of module names, got {quoted(patterns)}")
        self._deadline_s = time.monotonic() + _TIME_LIMIT_S
        self._expressions = [_expression(p[3:]) for p in patterns if p.startswith("re:")]
        self._paths = {without_root(p) for p in patterns if not p.startswith("re:")}
        self._globs = [f"*.{path}.*" for path in self._paths if "*" in path]

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        runs = (parts[start:end] for end in range(len(parts) + 1) for start in range(end))
        if any(".".join(run) in self._paths for run in runs):
            return True
        for expression in self._expressions:
            self._check_time()
            if any(expression.match(root + name) for root in _ROOTS):
                return True
        for glob in self._globs:
            self._check_time()
            if fnmatch.fnmatchcase(f".model.{name}.", glob):
                return True
        return False

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline_s:
            raise InputError("its patterns take too long to match")
