"""Ordinary layers of the same sizes, for planning a family that only transformers could count."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from perfcore.errors import quoted
from perfcore.llm.blocks import Attention, Experts, GroupedAttention, LatentAttention, Matrix, Mlp
from perfcore.llm.configs.linears import HEAD
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.model import Layer, Model, active_parameters, parameters
from perfcore.llm.model_memory import CachedLayer

_MOST_ERROR = 0.05  # in the parameters, and in the active ones
_IN_LAYER = re.compile(r"(?:decoder\.)?layers\.(\d+)\.(self_attn\.)?(.+)")

Named = Mapping[str, Matrix]


def _attention(own: Named, cached: CachedLayer, heads: int) -> Attention:
    output = own.get("out_proj") or own.get("dense") or own["o_proj"]
    width, head_dim = output.outputs, output.inputs // heads
    if down := own.get("kv_a_proj_with_mqa"):
        up, query_rank = own["kv_b_proj"], own["q_b_proj"].inputs if "q_b_proj" in own else None
        dims = up.outputs // heads - head_dim, down.outputs - up.inputs, head_dim
        return LatentAttention(width, heads, query_rank, up.inputs, *dims)
    kv_heads, rest = divmod(cached.elements_per_token, 2 * head_dim)
    if rest or heads % kv_heads:
        raise ValueError("its keys and values are not whole heads")
    return GroupedAttention(width, heads, kv_heads, head_dim, cached.window)


def _mlp(matrices: Sequence[Matrix], width: int) -> Mlp | None:
    gated = any(re.search("gate|w3", matrix.name) for matrix in matrices)
    hidden = sum(matrix.parameters_each for matrix in matrices) // (width * (2 + gated))
    return Mlp(width, hidden, gated) if hidden else None


def _feed_forward(own: Named, width: int, skipped: int) -> Mlp | Experts | None:
    """A plain MLP beside routed experts is their shared expert."""
    routed = [matrix for matrix in own.values() if matrix.stored > 1]
    plain = _mlp([matrix for matrix in own.values() if matrix.stored == 1], width)
    if expert := _mlp(routed, width):
        return Experts(width, expert, routed[0].stored, routed[0].stored - skipped, plain)
    return plain


def _model(loaded: LoadedModel, config: Mapping[str, Any], idle: int) -> Model:
    blocks: defaultdict[tuple[int, bool], dict[str, Matrix]] = defaultdict(dict)
    for matrix in loaded.linears:
        if match := _IN_LAYER.fullmatch(matrix.name):
            blocks[int(match[1]), bool(match[2])][match[3]] = matrix
    skipped = idle and idle // sum(m.parameters_each for m in loaded.linears if m.stored > 1)
    cached, layers = loaded.cache.layers if loaded.cache else (), []
    for index in range(1 + max(blocks)[0]):
        mixer = _attention(blocks[index, True], cached[index], config["num_attention_heads"])
        layers.append(Layer(mixer, _feed_forward(blocks[index, False], mixer.width, skipped)))
    tied = all(matrix.name != HEAD for matrix in loaded.linears)
    return Model(mixer.width, config["vocab_size"], tuple(layers), tied)


@lru_cache(maxsize=32)
def with_layers(loaded: LoadedModel) -> LoadedModel:
    """Unchanged unless every layer is attention and an MLP, and those hold nearly every weight."""
    if loaded.model or not (active := loaded.active_parameters):
        return loaded
    try:
        model = _model(loaded, config := json.loads(loaded.config_json), loaded.parameters - active)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):  # it is built in another way
        return loaded
    ratios = parameters(model) / loaded.parameters, active_parameters(model) / active
    if any(abs(ratio - 1) > _MOST_ERROR for ratio in ratios):
        return loaded
    note = (
        f"The layers of {quoted(loaded.family)} are not described here, so ordinary attention and "
        f"MLP layers of the same sizes stand in. They have {ratios[0]:.1%} of its parameters, and "
        "every figure is theirs."
    )
    if type(chosen := config.get("index_topk")) is int:
        note += (
            f" Its sparse attention reads only {chosen:,} tokens, so longer contexts are faster "
            "than predicted. The indexer and its cached keys are left out."
        )
    # The first notice says that the family's FLOPs are unknown.
    return replace(loaded, model=model, stand_in=note, notices=(note, *loaded.notices[1:]))
