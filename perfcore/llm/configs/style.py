"""How transformers' code for a family differs from Llama's in what a training step stores."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.training.setup import Style

_GEMMA = Style(norm="rms_fp32", scales_embedding=True)
_CLASSIC = Style(norm="layer", fused_qkv=True, attention_modules=("query_key_value", "dense"))
_DEEPSEEK = Style(rejoins_rotary=True, adapts_experts=True)
_QWEN3_5 = Style(
    norm="rms_fp32",
    rotary_share=0.25,
    rejoins_rotary=True,
    fp32_routing=False,
    recurrent_projections=4,
)
_STYLES = {
    "phi3": Style(fused_qkv=True, fused_gate=True, rejoins_rotary=True),
    "gemma2": replace(_GEMMA, caps_scores=True, caps_logits=True),
    "gemma3_text": _GEMMA,
    "gpt2": replace(
        _CLASSIC,
        activation="gelu_new",
        rotary_share=0,
        fp32_softmax=False,
        embedding_dropout=True,
        attention_dropout=True,
        residual_dropout=True,
        attention_modules=("attn.c_attn", "attn.c_proj"),
    ),
    "gpt_neox": replace(_CLASSIC, rotary_share=0.25, rejoins_rotary=True, parallel=True),
    "falcon": replace(_CLASSIC, parallel=True),
    "mixtral": Style(adapts_experts=True),
    "qwen3_moe": Style(fp32_routing=False, adapts_experts=True),
    "gpt_oss": Style(
        norm="rms_fp32", activation="clamped_swiglu", rejoins_rotary=True, fp32_routing=False
    ),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "nemotron_h": Style(rotary_share=0),
    "qwen3_next": replace(_QWEN3_5, recurrent_projections=2, adapts_experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}
# Config fields that turn a style's flag on unless they are zero, false or null.
_SWITCHES = {
    "parallel": ("use_parallel_residual", "parallel_attn"),
    "embedding_dropout": ("embd_pdrop",),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
    "residual_dropout": ("resid_pdrop", "hidden_dropout"),
    "caps_scores": ("attn_logit_softcapping",),
    "caps_logits": ("final_logit_softcapping",),
}
_ACTIVATION_FIELDS = ("hidden_activation", "activation_function", "activation", "hidden_act")
_ONE_KERNEL = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "relu")
_WRITTEN_OUT = ("gelu_new", "gelu_fast")

# The families whose traced memory the tests hold to transformers' real allocations.
CHECKED = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
)


def _activation(config: Mapping[str, Any]) -> object:
    return next((config[name] for name in _ACTIVATION_FIELDS if config.get(name)), None)


def style_of(loaded: LoadedModel) -> Style:
    config, style = json.loads(loaded.config_json), _STYLES.get(loaded.family, Style())
    changes: dict[str, Any] = {
        flag: bool(config[name])
        for flag, names in _SWITCHES.items()
        for name in names
        if name in config
    }
    if (activation := _activation(config)) and style.activation != "clamped_swiglu":
        changes["activation"] = activation if activation in _WRITTEN_OUT else "builtin"
    rope = config.get("rope_parameters")
    for source in (config, rope if isinstance(rope, dict) else {}):
        share = source.get("partial_rotary_factor", source.get("rotary_pct"))
        if style.rejoins_rotary and isinstance(share, int | float) and 0 <= share <= 1:
            changes["rotary_share"] = share
    return replace(style, **changes)


def is_checked(loaded: LoadedModel) -> bool:
    """False where the activations follow the general pattern rather than the family's own code."""
    activation = _activation(json.loads(loaded.config_json))
    return loaded.family in CHECKED and activation in (None, *_ONE_KERNEL, *_WRITTEN_OUT)
