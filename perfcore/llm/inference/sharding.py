"""Tensor parallelism: the part of a model that each card holds.

Heads, MLP columns and the vocabulary are split. Norms, routers and latent attention's low-rank
projections and cache are whole on every card. Every expert is split too, unless expert
parallelism deals the experts out to groups of cards, each of which splits only its own.
"""

import math
from dataclasses import replace
from functools import cache, lru_cache

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.errors import InputError
from perfcore.llm.blocks import Attention, Experts, GroupedAttention, Mlp, Recurrent
from perfcore.llm.model import Layer, Model

MAX_RANKS = 64


def _heads(heads: int, ranks: int) -> int:
    if heads % ranks:
        raise InputError(f"{ranks} cards cannot share {heads} heads evenly")
    return heads // ranks


def _shared_heads(heads: int, ranks: int) -> int:
    """With fewer heads than cards, each card keeps a copy of the one that its queries use."""
    if heads % ranks and ranks % heads:
        raise InputError(f"{ranks} cards can neither share nor replicate {heads} KV heads evenly")
    return max(1, heads // ranks)


def _mixer(block: Attention | Recurrent, ranks: int) -> Attention | Recurrent:
    heads = _heads(block.heads, ranks)
    if isinstance(block, GroupedAttention):
        return replace(block, heads=heads, kv_heads=_shared_heads(block.kv_heads, ranks))
    if isinstance(block, Recurrent):
        return replace(block, heads=heads, key_heads=_shared_heads(block.key_heads, ranks))
    return replace(block, heads=heads)


def _dense(block: Mlp, ranks: int) -> Mlp:
    return replace(block, hidden=ceil_div(block.hidden, ranks))


def _mlp(block: Mlp | Experts, ranks: int, expert_ranks: int) -> Mlp | Experts:
    if isinstance(block, Mlp):
        return _dense(block, ranks)
    shared = block.shared and _dense(block.shared, ranks)
    return replace(block, expert=_dense(block.expert, ranks // expert_ranks), shared=shared)


@lru_cache(maxsize=64)  # a search splits one model for many cards
def shard(model: Model, ranks: int, expert_ranks: int = 1) -> Model:
    """One card's part, as a model of its own, so that every count applies to it.

    It lists every expert, as the router scores them all. The card holds 1 in `expert_ranks`.
    """
    if ranks == 1:
        return model

    @cache
    def split(layer: Layer) -> Layer:
        mixer = layer.mixer and _mixer(layer.mixer, ranks)
        return Layer(mixer, layer.mlp and _mlp(layer.mlp, ranks, expert_ranks), layer.norms)

    vocabulary = ceil_div(model.vocabulary, ranks)
    return replace(model, vocabulary=vocabulary, layers=tuple(map(split, model.layers)))


def possible_ranks(model: Model) -> list[int]:
    """The numbers of cards among which the model's heads divide."""
    mixers = {layer.mixer for layer in model.layers if layer.mixer}
    possible = []
    for ranks in range(1, MAX_RANKS + 1):
        try:
            for block in mixers:
                _mixer(block, ranks)
        except InputError:
            continue
        possible.append(ranks)
    return possible


def possible_expert_ranks(model: Model, ranks: int) -> list[int]:
    """The numbers of groups that divide both the cards and the experts."""
    counts = [layer.mlp.count for layer in model.layers if isinstance(layer.mlp, Experts)]
    common = math.gcd(ranks, *counts) if counts else 1
    return [groups for groups in range(1, common + 1) if common % groups == 0]
