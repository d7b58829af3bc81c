"""Readers for the parts that several families spell alike."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from perfcore.errors import InputError
from perfcore.llm.blocks import Experts, GroupedAttention, Mlp
from perfcore.llm.configs.fields import MAX_CONTEXT, Fields
from perfcore.llm.model import Layer, Model

FULL, SLIDING = "full_attention", "sliding_attention"


def kv_heads(fields: Fields, key: str = "num_key_value_heads") -> int:
    """Null means one for each query head."""
    if fields.optional(key) is None:
        return fields.size("num_attention_heads")
    fields.quotient("num_attention_heads", key)
    return fields.size(key)


def attention(
    fields: Fields, *, bias: bool = False, qk_norm: bool = False, own_head_dim: bool = False
) -> GroupedAttention:
    """With `own_head_dim`, the family never derives the head size from the width."""
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_dim = fields.size("head_dim") if own_head_dim else fields.optional("head_dim")
    head_dim = head_dim or fields.quotient("hidden_size", "num_attention_heads")
    return GroupedAttention(width, heads, kv_heads(fields), head_dim, None, bias, bias, qk_norm)


def mlp(
    fields: Fields, key: str = "intermediate_size", *, gated: bool = True, bias: bool = False
) -> Mlp:
    return Mlp(fields.size("hidden_size"), fields.size(key), gated, bias)


def experts(fields: Fields, count_key: str, expert: Mlp, shared: Mlp | None = None) -> Experts:
    count, per_token = fields.size(count_key), fields.size("num_experts_per_tok")
    if per_token > count:
        raise InputError(f"{fields.shown('num_experts_per_tok')} exceeds {fields.shown(count_key)}")
    return Experts(fields.size("hidden_size"), expert, count, per_token, shared)


def window(fields: Fields) -> int | None:
    return fields.optional("sliding_window", high=MAX_CONTEXT)


def windowed(
    fields: Fields, block: GroupedAttention, size: int | None, slides: Callable[[int], bool]
) -> list[GroupedAttention]:
    """Each layer's attention: as `layer_types` lists it, or else by the family's rule."""
    depth = fields.depth()
    listed = fields.per_layer("layer_types", (FULL, SLIDING))
    if listed and len(listed) != depth:
        raise InputError(f"{fields.name('layer_types')} contradicts the default num_hidden_layers")
    if listed and SLIDING in listed and size is None:
        raise InputError(
            f"{fields.name('layer_types')} has {SLIDING}, but {fields.name('sliding_window')} "
            "is null or not in use"
        )
    sliding = replace(block, window=size)
    return [
        sliding if size and (listed[index] == SLIDING if listed else slides(index)) else block
        for index in range(depth)
    ]


def uniform(fields: Fields, block: GroupedAttention, size: int | None) -> list[GroupedAttention]:
    """Each layer's attention, in a family whose layers all have one window or none."""
    blocks = windowed(fields, block, size, lambda index: True)
    if any(each.window != size for each in blocks):
        raise InputError(
            f"{fields.name('layer_types')} has {FULL}, but this family applies "
            f"{fields.shown('sliding_window')} to every layer"
        )
    return blocks


def model(fields: Fields, layers: Iterable[Layer]) -> Model:
    width, vocabulary = fields.size("hidden_size"), fields.size("vocab_size")
    return Model(width, vocabulary, tuple(layers), fields.flag("tie_word_embeddings"))
