"""Small valid configs of every family, with optional keys given, null or left out at random."""

import random

ABSENT = object()
FLAG = (True, False, ABSENT)
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _family_choices(family, depth, heads, rng):
    """For each key beyond the core sizes, the values to draw from."""

    def size():
        return 2 * rng.randint(2, 24)

    def per_layer(*kinds):
        return [rng.choice(kinds) for _ in range(depth)]

    kv = rng.choice([n for n in range(1, heads + 1) if heads % n == 0])
    window = (rng.randint(2, 9), rng.randint(2, 9), ABSENT)
    layer_types = (per_layer(FULL, SLIDING), None, ABSENT)
    grouped = {"num_key_value_heads": (kv,), "head_dim": (8 * rng.randint(1, 4), ABSENT)}
    if heads == 32:  # every family's default divides it
        grouped["num_key_value_heads"] = (kv, ABSENT)
    nullable_kv = {"num_key_value_heads": (*grouped["num_key_value_heads"], None)}
    biased = grouped | {"attention_bias": FLAG}
    routed = {"num_experts_per_tok": (1, 2, 3, ABSENT), "moe_intermediate_size": (size(),)}
    qwen_window = {"use_sliding_window": FLAG, "sliding_window": (*window, None)}
    qwen = qwen_window | {"max_window_layers": (0, rng.randint(0, depth), ABSENT)}
    if rng.random() < 0.3:
        qwen |= {"use_sliding_window": (True,), "sliding_window": window}
        qwen |= {"layer_types": layer_types}
    gemma = biased | {"sliding_window": window, "layer_types": layer_types}
    deepseek = routed | {
        "num_key_value_heads": (heads,),
        "attention_bias": FLAG,
        "mlp_bias": FLAG,
        "q_lora_rank": (size(), None, ABSENT),
        **{key: (size(), ABSENT) for key in ("kv_lora_rank", "v_head_dim")},
        **{key: (size(), ABSENT) for key in ("qk_nope_head_dim", "qk_rope_head_dim")},
        "first_k_dense_replace": (0, 1, depth, ABSENT),
        "n_routed_experts": (8, 16, ABSENT),
        "n_shared_experts": (0, 1, 3, ABSENT),
        "n_group": (1,),
        "topk_group": (1,),
    }
    delta_net = biased | {
        "layer_types": (per_layer(FULL, LINEAR), None, ABSENT),
        "full_attention_interval": (1, 2, 3, ABSENT),
        "linear_num_key_heads": (1, 2, 4),
        "linear_num_value_heads": (4, 8, ABSENT),
        **{key: (size(), ABSENT) for key in ("linear_key_head_dim", "linear_value_head_dim")},
        "linear_conv_kernel_dim": (2, 3, ABSENT),
    }
    pattern = rng.choice(
        [
            {"hybrid_override_pattern": ("".join([*per_layer(*"M*E-")[1:], "*"]),)},
            {"layers_block_type": ([*per_layer("mamba", "attention", "moe", "mlp")[1:], FULL],)},
        ]
    )
    return {
        "llama": biased | nullable_kv | {"mlp_bias": FLAG, "head_dim": (16, None, ABSENT)},
        "mistral": biased | {"sliding_window": (*window, None), "head_dim": (16, None, ABSENT)},
        "phi3": biased | nullable_kv | {"sliding_window": (*window, None)},
        "qwen2": biased | nullable_kv | qwen,
        "qwen3": biased | nullable_kv | qwen,
        "gemma2": gemma,
        "gemma3_text": gemma | {"sliding_window_pattern": (1, 2, 3, ABSENT)},
        "gpt2": {"n_inner": (size(), None, ABSENT), "n_positions": (32 + size(), ABSENT)},
        "gpt_neox": {"attention_bias": FLAG, "use_parallel_residual": FLAG},
        "falcon": {
            **dict.fromkeys(("multi_query", "bias"), (*FLAG, None)),
            "ffn_hidden_size": (size(), None, ABSENT),
            **rng.choice(
                [
                    {"new_decoder_architecture": (False, ABSENT), "parallel_attn": FLAG},
                    {
                        "new_decoder_architecture": (True,),
                        "num_kv_heads": (kv, None, ABSENT),
                        "num_ln_in_parallel_attn": (1, 2, None, ABSENT),
                    },
                ]
            ),
        },
        "mixtral": {
            **biased,
            **routed,
            "sliding_window": (*window, None),
            rng.choice(["num_local_experts", "num_experts"]): (3, 5, ABSENT),
        },
        "qwen3_moe": {
            **biased,
            **routed,
            **qwen_window,
            rng.choice(["num_local_experts", "num_experts"]): (8, 11, ABSENT),
            "decoder_sparse_step": (1, 2, 3, ABSENT),
            "mlp_only_layers": (rng.sample(range(depth), rng.randint(0, depth)), None, ABSENT),
        },
        "gpt_oss": gemma | routed | {"num_local_experts": (4, 7, ABSENT)},
        "deepseek_v2": deepseek | {"num_experts_per_tok": (1, 2, 3)},
        "deepseek_v3": deepseek,
        "nemotron_h": {
            **biased,
            **routed,
            **pattern,
            **dict.fromkeys(("use_bias", "mlp_bias", "use_conv_bias", "mamba_proj_bias"), FLAG),
            "num_hidden_layers": (depth, ABSENT),
            "mamba_num_heads": (8, 16),
            "mamba_head_dim": (size(), ABSENT),
            "ssm_state_size": (size(), ABSENT),
            rng.choice(["n_groups", "mamba_n_groups"]): (1, 2, 4, ABSENT),
            rng.choice(["conv_kernel", "mamba_d_conv"]): (2, 3, ABSENT),
            "chunk_size": (8,),
            "n_routed_experts": (4, 6, ABSENT),
            "n_shared_experts": (1, 2, ABSENT),
            "moe_shared_expert_intermediate_size": (size(), ABSENT),
            "moe_latent_size": (size(), None, ABSENT),
        },
        "qwen3_next": {
            **delta_net,
            **routed,
            "num_experts": (10, 11, ABSENT),
            "shared_expert_intermediate_size": (size(), ABSENT),
            "decoder_sparse_step": (1, 2, ABSENT),
            "mlp_only_layers": ([0], None, ABSENT),
        },
        "qwen3_5_text": delta_net,
        "qwen3_5_moe_text": {
            **delta_net,
            **routed,
            "num_experts": (8, 9, ABSENT),
            "shared_expert_intermediate_size": (size(), ABSENT),
        },
    }[family]


def random_config(family, seed):
    rng = random.Random(f"{family} {seed}")
    depth, heads = rng.randint(1, 7), rng.choice([1, 2, 4, 6, 32])
    choices = {
        "model_type": (family,),
        "vocab_size": (rng.randint(50, 300),),
        "hidden_size": (heads * 8 * rng.randint(1, 2),),
        "intermediate_size": (rng.randint(5, 90),),
        "num_hidden_layers": (depth,),
        "num_attention_heads": (heads,),
        "tie_word_embeddings": FLAG,
        "pad_token_id": (0,),
    } | _family_choices(family, depth, heads, rng)
    drawn = {key: rng.choice(values) for key, values in choices.items()}
    return {key: value for key, value in drawn.items() if value is not ABSENT}
