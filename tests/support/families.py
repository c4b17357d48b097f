"""Families with experts, latents or windows: arguments of `save_tiny_model`, and full-size configs."""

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

_QWEN3_30B = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
# As published, it leaves out the vocabulary, the number of positions and the RoPE bases.
_GEMMA3_27B_TEXT = {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4_E2B_TEXT = {
    "num_hidden_layers": 35,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "layer_types": ([_SLIDING] * 4 + [_FULL]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
}
_LATENT_SIZES = {
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_group": 8,
    "max_position_embeddings": 163840,
}
_DEEPSEEK_V2 = _LATENT_SIZES | {
    "num_hidden_layers": 60,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 1,
    "n_routed_experts": 160,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "group_limited_greedy",
    "topk_group": 3,
    "vocab_size": 102400,
}
_DEEPSEEK_V3 = _LATENT_SIZES | {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "topk_group": 4,
    "vocab_size": 129280,
}
_MIXTRAL_8X7B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
FULL_SIZE = {
    name: {"architectures": [architecture], **sizes}
    for name, architecture, sizes in [
        ("qwen3-30b-a3b", "Qwen3MoeForCausalLM", _QWEN3_30B),
        ("mixtral-8x7b", "MixtralForCausalLM", _MIXTRAL_8X7B),
        ("deepseek-v2", "DeepseekV2ForCausalLM", _DEEPSEEK_V2),
        ("deepseek-v3", "DeepseekV3ForCausalLM", _DEEPSEEK_V3),
        ("gemma-3-27b", "Gemma3ForConditionalGeneration", {"text_config": _GEMMA3_27B_TEXT}),
        ("gemma-4-e2b", "Gemma4ForConditionalGeneration", {"text_config": _GEMMA4_E2B_TEXT}),
    ]
}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
