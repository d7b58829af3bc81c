"""Families in which only some layers attend, and others carry a recurrent state."""

from collections.abc import Callable
from dataclasses import replace

from perfcore.dtypes import DTYPES, STORAGE_DTYPES
from perfcore.errors import InputError
from perfcore.llm.blocks import Experts, Matrix, Mlp, Recurrent
from perfcore.llm.configs import parts, sparse
from perfcore.llm.configs.fields import Fields
from perfcore.llm.configs.parts import FULL
from perfcore.llm.model import Layer, Model

_LINEAR = "linear_attention"
_STATE_DTYPES = {DTYPES[name].torch_name: name for name in STORAGE_DTYPES}
_MIXERS = {FULL: FULL, _LINEAR: _LINEAR, "attention": FULL, "mamba": _LINEAR}
_NEMOTRON_NAMES = _MIXERS | {"moe": "moe", "mlp": "mlp"}
_NEMOTRON_LETTERS = {"M": _LINEAR, "*": FULL, "E": "moe", "-": "mlp"}


def _state_dtype(fields: Fields, key: str) -> str:
    return _STATE_DTYPES[fields.choice(key, _STATE_DTYPES) or "float32"]


def _mamba2(fields: Fields) -> Recurrent:
    fields.quotient("mamba_num_heads", "n_groups")
    return Recurrent(
        width=fields.size("hidden_size"),
        heads=fields.size("mamba_num_heads"),
        key_heads=fields.size("n_groups"),
        key_dim=fields.size("ssm_state_size"),
        value_dim=fields.size("mamba_head_dim"),
        conv_taps=fields.size("conv_kernel"),
        delta_rule=False,
        bias=fields.flag("use_bias"),
        conv_bias=fields.flag("use_conv_bias"),
        state_dtype=_state_dtype(fields, "mamba_ssm_cache_dtype"),
    )


def _nemotron_experts(fields: Fields) -> Experts:
    bias = fields.flag("mlp_bias")
    expert = parts.mlp(fields, "moe_intermediate_size", gated=False)
    shared = parts.mlp(fields, "moe_shared_expert_intermediate_size", gated=False, bias=bias)
    experts = parts.experts(fields, "n_routed_experts", expert, shared)
    if latent := fields.optional("moe_latent_size"):  # the routed experts work on a narrower stream
        down = Matrix("into the experts", expert.width, latent, bias)
        up = Matrix("out of the experts", latent, expert.width, bias)
        return replace(experts, expert=replace(expert, width=latent), extra=(down, up))
    return experts


def _nemotron_layer(fields: Fields, kind: str) -> Layer:
    if kind == FULL:
        return Layer(parts.attention(fields, own_head_dim=True), None, norms=1)
    if kind == _LINEAR:
        return Layer(_mamba2(fields), None, norms=1)
    if kind == "moe":
        return Layer(None, _nemotron_experts(fields), norms=1)
    return Layer(None, parts.mlp(fields, gated=False, bias=fields.flag("mlp_bias")), norms=1)


def nemotron_h(fields: Fields) -> Model:
    names = fields.per_layer("layers_block_type", _NEMOTRON_NAMES) or []
    letters = fields.per_layer("hybrid_override_pattern", _NEMOTRON_LETTERS, str) or []
    listed, spelled = [_NEMOTRON_NAMES[n] for n in names], [_NEMOTRON_LETTERS[c] for c in letters]
    pattern, kinds = fields.name("hybrid_override_pattern"), listed or spelled
    if not kinds:
        raise InputError(f"{pattern} or layers_block_type is missing")
    if spelled and kinds != spelled:
        raise InputError(f"{pattern} contradicts {fields.name('layers_block_type')}")
    if FULL not in kinds and _LINEAR not in kinds:
        raise InputError(f"{pattern} or layers_block_type needs an attention or Mamba layer")
    model = parts.model(fields, (_nemotron_layer(fields, kind) for kind in kinds))
    if model.tied:
        fields.doubts.append(
            f"{fields.name('tie_word_embeddings')} is true, but transformers never ties this "
            "family's embeddings, so they count as untied."
        )
    return replace(model, tied=False)


def _delta_net(fields: Fields) -> Recurrent:
    fields.quotient("linear_num_value_heads", "linear_num_key_heads")
    return Recurrent(
        width=fields.size("hidden_size"),
        heads=fields.size("linear_num_value_heads"),
        key_heads=fields.size("linear_num_key_heads"),
        key_dim=fields.size("linear_key_head_dim"),
        value_dim=fields.size("linear_value_head_dim"),
        conv_taps=fields.size("linear_conv_kernel_dim"),
        delta_rule=True,
        state_dtype=_state_dtype(fields, "mamba_ssm_dtype"),
    )


def _qwen3_5(fields: Fields, mlp: Callable[[int], Mlp | Experts]) -> Model:
    bias = fields.flag("attention_bias")
    attention = parts.attention(fields, bias=bias, qk_norm=True, own_head_dim=True)
    attention = replace(attention, output_gate=True)
    if (kinds := fields.per_layer("layer_types", _MIXERS)) is None:
        period = fields.size("full_attention_interval")
        kinds = [_LINEAR if (index + 1) % period else FULL for index in range(fields.depth())]
    mixers = (attention if _MIXERS[kind] == FULL else _delta_net(fields) for kind in kinds)
    return parts.model(fields, (Layer(mixer, mlp(index)) for index, mixer in enumerate(mixers)))


def qwen3_5(fields: Fields) -> Model:
    return _qwen3_5(fields, lambda index: parts.mlp(fields))


def _gated_experts(fields: Fields) -> Experts:
    expert = parts.mlp(fields, "moe_intermediate_size")
    shared = parts.mlp(fields, "shared_expert_intermediate_size")
    experts = parts.experts(fields, "num_experts", expert, shared)
    return replace(experts, extra=(Matrix("shared gate", expert.width, 1),))


def qwen3_5_moe(fields: Fields) -> Model:
    return _qwen3_5(fields, lambda index: _gated_experts(fields))


def qwen3_next(fields: Fields) -> Model:
    return _qwen3_5(fields, sparse.qwen_mlps(fields, lambda: _gated_experts(fields)))
