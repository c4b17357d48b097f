"""A tiny model of each family that has experts, latents or windows, as arguments of `save_tiny_model`."""

WINDOW = 24  # Not a multiple of a page.
_SLIDING, _FULL = "sliding_attention", "full_attention"
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 0.9,
        "mscale_all_dim": 0.7,
    },
}
TINY_FAMILIES = {
    "qwen3-moe": {
        "family": "Qwen3Moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "mixtral": {"family": "Mixtral", "num_local_experts": 4, "sliding_window": WINDOW},
    "deepseek-v2": _DEEPSEEK
    | {"family": "DeepseekV2", "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek-v3": _DEEPSEEK | {"family": "DeepseekV3", "q_lora_rank": 48},
    "gemma3": {
        "family": "Gemma3Text",
        "sliding_window": WINDOW,
        "layer_types": [_SLIDING, _FULL, _SLIDING],
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            _FULL: {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        },
    },
    "gemma4": {
        "family": "Gemma4Text",
        "num_hidden_layers": 5,
        "sliding_window": WINDOW,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 330,
        "final_logit_softcapping": 5.0,
        "pad_token_id": 0,
    },
}
