"""Families whose every layer is attention and one MLP."""

from dataclasses import replace

from perfcore.errors import InputError
from perfcore.llm.blocks import GroupedAttention, Mlp
from perfcore.llm.configs import parts
from perfcore.llm.configs.fields import Fields
from perfcore.llm.model import Layer, Model


def llama(fields: Fields) -> Model:
    attention = parts.attention(fields, bias=fields.flag("attention_bias"))
    mlp = parts.mlp(fields, bias=fields.flag("mlp_bias"))
    return parts.model(fields, (Layer(a, mlp) for a in parts.uniform(fields, attention, None)))


def mistral(fields: Fields) -> Model:
    blocks = parts.windowed(fields, parts.attention(fields), parts.window(fields), lambda _: True)
    return parts.model(fields, (Layer(block, parts.mlp(fields)) for block in blocks))


def phi3(fields: Fields) -> Model:
    blocks = parts.uniform(fields, parts.attention(fields), parts.window(fields))
    return parts.model(fields, (Layer(block, parts.mlp(fields)) for block in blocks))


def _qwen(fields: Fields, attention: GroupedAttention) -> Model:
    """Despite its name, `max_window_layers` counts the first layers, which have no window."""
    window = parts.window(fields) if fields.flag("use_sliding_window") else None
    blocks = parts.windowed(
        fields, attention, window, lambda index: index >= fields.size("max_window_layers", low=0)
    )
    return parts.model(fields, (Layer(block, parts.mlp(fields)) for block in blocks))


def qwen2(fields: Fields) -> Model:
    return _qwen(fields, replace(parts.attention(fields), qkv_bias=True))


def qwen3(fields: Fields) -> Model:
    bias = fields.flag("attention_bias")
    return _qwen(fields, parts.attention(fields, bias=bias, qk_norm=True, own_head_dim=True))


def _gemma(fields: Fields, period: int, *, qk_norm: bool) -> Model:
    """The last of every `period` layers has no window. Each block has a norm on both sides."""
    if fields.flag("use_bidirectional_attention"):
        raise InputError(
            f"{fields.name('use_bidirectional_attention')} is true, and only decoders are counted"
        )
    bias = fields.flag("attention_bias")
    attention = parts.attention(fields, bias=bias, qk_norm=qk_norm, own_head_dim=True)
    blocks = parts.windowed(fields, attention, parts.window(fields), lambda i: (i + 1) % period > 0)
    return parts.model(fields, (Layer(block, parts.mlp(fields), norms=4) for block in blocks))


def gemma2(fields: Fields) -> Model:
    return _gemma(fields, 2, qk_norm=False)


def gemma3(fields: Fields) -> Model:
    period = 1 if fields.has("layer_types") else fields.size("sliding_window_pattern")
    return _gemma(fields, period, qk_norm=True)


def _classic(fields: Fields, kv_heads: int, attention_bias: bool, mlp: Mlp, norms: int) -> Model:
    """LayerNorm, and heads that divide the width between them."""
    heads = fields.size("num_attention_heads")
    head_dim = fields.quotient("hidden_size", "num_attention_heads")
    block = GroupedAttention(
        mlp.width, heads, kv_heads, head_dim, qkv_bias=attention_bias, output_bias=attention_bias
    )
    return replace(parts.model(fields, [Layer(block, mlp, norms)] * fields.depth()), norm_bias=True)


def gpt2(fields: Fields) -> Model:
    if fields.flag("add_cross_attention"):
        raise InputError(
            f"{fields.name('add_cross_attention')} is true, and only decoders without an encoder "
            "are counted"
        )
    width = fields.size("hidden_size")
    mlp = Mlp(width, fields.optional("n_inner") or 4 * width, gated=False, bias=True)
    model = _classic(fields, fields.size("num_attention_heads"), True, mlp, norms=2)
    return replace(model, learned_positions=fields.size("max_position_embeddings"))


def gpt_neox(fields: Fields) -> Model:
    mlp = parts.mlp(fields, gated=False, bias=True)
    heads = fields.size("num_attention_heads")
    return _classic(fields, heads, fields.flag("attention_bias"), mlp, norms=2)


def falcon(fields: Fields) -> Model:
    """`new_decoder_architecture` overrides `multi_query`, and by default adds a second norm."""
    new, bias = fields.flag("new_decoder_architecture"), fields.flag("bias")
    if not new and fields.flag("multi_query"):
        kv_heads = 1
    else:
        kv_heads = parts.kv_heads(fields, "num_kv_heads")
        if not new and kv_heads != fields.size("num_attention_heads"):
            raise InputError(f"{fields.shown('num_kv_heads')} needs new_decoder_architecture")
    norms = 2
    if fields.flag("parallel_attn"):
        norms = fields.optional("num_ln_in_parallel_attn", high=2) or (2 if new else 1)
    width = fields.size("hidden_size")
    mlp = Mlp(width, fields.optional("ffn_hidden_size") or 4 * width, gated=False, bias=bias)
    return _classic(fields, kv_heads, bias, mlp, norms)
