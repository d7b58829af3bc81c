"""Families with attention in every layer and a mixture of experts in some or all."""

from collections.abc import Callable
from dataclasses import replace

from perfcore.errors import InputError, quoted
from perfcore.llm.blocks import Experts, LatentAttention, Mlp
from perfcore.llm.configs import parts
from perfcore.llm.configs.fields import Fields
from perfcore.llm.model import Layer, Model


def mixtral(fields: Fields) -> Model:
    blocks = parts.uniform(fields, parts.attention(fields), parts.window(fields))
    experts = parts.experts(fields, "num_local_experts", parts.mlp(fields))
    return parts.model(fields, (Layer(block, experts) for block in blocks))


def qwen_mlps(fields: Fields, experts: Callable[[], Experts]) -> Callable[[int], Mlp | Experts]:
    """Each layer's MLP by its index, in families where some layers may stay dense."""
    dense_layers = fields.raw("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or any(type(n) is not int for n in dense_layers):
        raise InputError(
            f"{fields.name('mlp_only_layers')} must list layer numbers, got {quoted(dense_layers)}"
        )
    dense = set(dense_layers)

    def mlp(index: int) -> Mlp | Experts:
        if (
            index in dense
            or fields.size("num_experts", low=0) == 0
            or (index + 1) % fields.size("decoder_sparse_step")
        ):
            return parts.mlp(fields)
        return experts()

    return mlp


def qwen3_moe(fields: Fields) -> Model:
    def experts() -> Experts:
        return parts.experts(fields, "num_experts", parts.mlp(fields, "moe_intermediate_size"))

    mlp = qwen_mlps(fields, experts)
    attention = parts.attention(fields, bias=fields.flag("attention_bias"), qk_norm=True)
    window = parts.window(fields) if fields.flag("use_sliding_window") else None
    blocks = parts.uniform(fields, attention, window)
    return parts.model(fields, (Layer(block, mlp(index)) for index, block in enumerate(blocks)))


def gpt_oss(fields: Fields) -> Model:
    attention = parts.attention(fields, bias=fields.flag("attention_bias"), own_head_dim=True)
    blocks = parts.windowed(
        fields, replace(attention, sinks=True), parts.window(fields), lambda index: index % 2 == 0
    )
    experts = parts.experts(fields, "num_local_experts", parts.mlp(fields, bias=True))
    return parts.model(fields, (Layer(b, replace(experts, router_bias=True)) for b in blocks))


def _deepseek(fields: Fields, *, mlp_bias: bool) -> Model:
    attention = LatentAttention(
        width=fields.size("hidden_size"),
        heads=fields.size("num_attention_heads"),
        query_rank=fields.optional("q_lora_rank"),
        kv_rank=fields.size("kv_lora_rank"),
        content_dim=fields.size("qk_nope_head_dim", low=0),
        rotary_dim=fields.size("qk_rope_head_dim", low=0),
        value_dim=fields.size("v_head_dim"),
        bias=fields.flag("attention_bias"),
    )
    if fields.raw("moe_layer_freq") not in (None, 1):
        fields.doubts.append(
            f"{fields.name('moe_layer_freq')} is not 1. transformers ignores it, as this count "
            "does, but the model's own code may not."
        )

    def mlp(index: int) -> Mlp | Experts:
        if index < fields.size("first_k_dense_replace", low=0):
            return parts.mlp(fields, bias=mlp_bias)
        expert = parts.mlp(fields, "moe_intermediate_size")
        shared_hidden = expert.hidden * (fields.optional("n_shared_experts", low=0) or 0)
        shared = replace(expert, hidden=shared_hidden, bias=mlp_bias)  # one wide MLP for them all
        return parts.experts(
            fields, "n_routed_experts", expert, shared if shared_hidden or mlp_bias else None
        )

    return parts.model(fields, (Layer(attention, mlp(index)) for index in range(fields.depth())))


def deepseek_v2(fields: Fields) -> Model:
    return _deepseek(fields, mlp_bias=fields.flag("mlp_bias"))


def deepseek_v3(fields: Fields) -> Model:
    return _deepseek(fields, mlp_bias=False)
