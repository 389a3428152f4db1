"""What makes a model of each family tiny."""

DENSE = {"intermediate_size": 512, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
# Two key heads with four value heads each, so that their order in GGUF is not its own inverse.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.05,
    "logits_scaling": 1.5,
}
ROUTED = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
LATENT = {
    "intermediate_size": 512,
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
GEMMA4 = DENSE | SLIDING | {"head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 8.0}
LFM2 = DENSE | {"layer_types": ["conv", "full_attention"]}
MROPE = {"head_dim": 64, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [11, 11, 10]}}
SETTINGS = {
    "deepseek_v3": LATENT | ROUTED | {"first_k_dense_replace": 1},
    "gemma3_text": DENSE | SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 96},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 0},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe": DENSE | ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | ROUTED | {"n_group": 1},
    "gpt_oss": DENSE | SLIDING | LOCAL_EXPERTS | {"head_dim": 32},
    "granitemoehybrid": {
        **DENSE | MULTIPLIERS | LOCAL_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_intermediate_size": 512,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "lfm2": LFM2,
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1},
    "minimax_m2": DENSE | LOCAL_EXPERTS | {"head_dim": 32, "rotary_dim": 16},
    "ministral3": DENSE | {"head_dim": 32},
    "mixtral": DENSE | LOCAL_EXPERTS,
    "nemotron_h": {
        **DENSE | ROUTED,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 512,
    },
    "phi3": DENSE | {"pad_token_id": None},
    "qwen3_next": {
        **DELTA_NET | EXPERTS,
        "shared_expert_intermediate_size": 256,
        "rope_parameters": {"rope_theta": 1e4},
    },
    "qwen3_vl_text": DENSE | MROPE,
    "qwen3_vl_moe_text": DENSE | MROPE | EXPERTS,
    "gpt2": {},
    "granite": DENSE | MULTIPLIERS,
    "granitemoe": DENSE | MULTIPLIERS | LOCAL_EXPERTS,
    "llama": DENSE,
    "olmo2": DENSE,
    "olmo3": DENSE | {"num_hidden_layers": 4, "sliding_window": 16},
    "smollm3": DENSE | {"num_hidden_layers": 4, "pad_token_id": None},
    "mistral": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "qwen3_moe": DENSE | EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": DENSE | DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 256},
}
