"""Families that are more than Llama: arguments of `save_tiny_model`, and full-size configs."""

WINDOW = 24  # Not a multiple of a page.
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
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
# With few heads, many positions would have a score of exactly zero, and transformers breaks ties by chance.
_SPARSE = _DEEPSEEK | {"q_lora_rank": 48, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 20}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR, _LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
HYBRID_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_STEERED = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
_KIMI = {
    "num_hidden_layers": 5,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "num_experts": 8,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "pad_token_id": None,
}
_KDA = {"kda_layers": [1, 3, 4], "full_attn_layers": [2, 5], "num_heads": 4, "head_dim": 16}
_K3_KEYS = {
    "hidden_act": "situ",
    "latent_moe_use_norm": True,
    "mla_use_output_gate": True,
    "moe_renormalize": True,
    "num_shared_experts": 2,
    "rms_norm_eps": 1e-5,
}
_K3_KDA = {"short_conv_kernel_size": 4, "use_full_rank_gate": True, "gate_lower_bound": -5.0}
_SPARSE_V4, _HEAVY_V4 = "compressed_sparse_attention", "heavily_compressed_attention"
_M3_SPARSE = "minimax_m3_sparse"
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
    "gemma4-moe": {
        "family": "Gemma4Text",
        "sliding_window": WINDOW,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "num_hidden_layers": 4,
        "num_key_value_heads": 4,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "pad_token_id": 0,
    },
    "gpt-oss": {
        "family": "GptOss",
        "intermediate_size": 64,  # As published, its stacks are square.
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "swiglu_limit": 1.5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "glm4-moe": {
        "family": "Glm4Moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "minimax-m2": {"family": "MiniMaxM2", "num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 8},
    "qwen3-next": HYBRID | HYBRID_EXPERTS | {"family": "Qwen3Next", "mlp_only_layers": [1]},
    "qwen3.5": HYBRID | {"family": "Qwen3_5Text"},
    "qwen3.5-moe": HYBRID | HYBRID_EXPERTS | {"family": "Qwen3_5MoeText"},
    "deepseek-v3.2": _SPARSE | {"family": "DeepseekV32", "num_nextn_predict_layers": 1},
    "glm-5": _SPARSE | {"family": "GlmMoeDsa", "num_nextn_predict_layers": 1},
    # On two or three stages, picks cross from one to the next. Their count doesn't divide by 2 or 4.
    "glm-5.2": _SPARSE
    | {"family": "GlmMoeDsa", "num_nextn_predict_layers": 1, "num_hidden_layers": 5, "index_topk": 19}
    | {"indexer_types": ["full", "full", "shared", "shared", "shared"]},
    "llama4": {
        "family": "Llama4Text",
        "attention_chunk_size": 16,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "intermediate_size": 64,  # As in neither published model, its second stack is square.
        "intermediate_size_mlp": 96,
        "num_local_experts": 4,
        "floor_scale": 8,
        "attn_scale": 0.4,
    },
    "lfm2": {
        "family": "Lfm2",
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", _FULL, "conv"],
        "conv_bias": True,
        "block_multiple_of": 24,
    },
    "deepseek-v4": _STEERED
    | {
        "family": "DeepseekV4",
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _SPARSE_V4, _HEAVY_V4, _SPARSE_V4],
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {_SPARSE_V4: 4, _HEAVY_V4: 16},
        "sliding_window": WINDOW,
        "num_key_value_heads": 1,
        "num_attention_heads": 8,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 48,
        "o_groups": 4,
        "o_lora_rank": 32,
        "index_n_heads": 24,
        "index_head_dim": 16,
        "index_topk": 5,
        "n_routed_experts": 8,
        "intermediate_size": 32,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 4,
        "swiglu_limit": 1.5,
        "rope_theta": 100.0,
        "compress_rope_theta": 500.0,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "kimi-linear": _KIMI | {"family": "KimiLinear", "linear_attn_config": _KDA},
    "kimi-k3": _KIMI
    | _K3_KEYS
    | {
        "family": "KimiK3",
        "linear_attn_config": _KDA | _K3_KDA,
        "q_lora_rank": 48,
        "attn_res_block_size": 2,
        "routed_expert_hidden_size": 32,
        "activation_situ_beta": 1.5,
        "activation_situ_linear_beta": 2.0,
    },
    "nemotron-3": _STEERED
    | {
        "family": "NemotronH",
        "num_hidden_layers": 7,
        "hybrid_override_pattern": "MEM*E-M",
        "mamba_num_heads": 24,
        "mamba_head_dim": 32,
        "n_groups": 4,
        "ssm_state_size": 16,
        "use_bias": True,
        "n_routed_experts": 8,
        "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "pad_token_id": None,
    },
    "minimax-m3": {
        "family": "MiniMaxM3VLText",
        "layer_types": [_FULL, _M3_SPARSE, _M3_SPARSE],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "intermediate_size": 32,
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "rotary_dim": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 16,
        "index_topk_blocks": 2,
    },
    "mimo-v2": _STEERED
    | {
        "family": "MiMoV2Flash",
        "layer_types": [_FULL, _SLIDING, _SLIDING],
        "sliding_window": WINDOW,
        "head_dim": 192,
        "v_head_dim": 24,
        "n_routed_experts": 8,
    },
}
_FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_IN_TURN = {"sliding_window": WINDOW, "layer_types": [_SLIDING, _FULL, _SLIDING]}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 16}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 3.0],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 13.0],
}
# Those that are Llama or another family above, wired or named otherwise.
LONG_TAIL = {
    name: {"pad_token_id": None, **keys}
    for name, keys in {
        "arcee": _BIASES | {"family": "Arcee"},
        "cohere": {"family": "Cohere", "use_qk_norm": True, "logit_scale": 0.7},
        "cohere2": _IN_TURN | {"family": "Cohere2", "logit_scale": 0.7},
        "cwm": _IN_TURN | {"family": "Cwm"},
        "ernie4.5": {"family": "Ernie4_5", "use_bias": True},
        "ernie4.5-moe": {
            "family": "Ernie4_5_Moe",
            "moe_num_experts": 8,
            "moe_k": 3,
            "moe_intermediate_size": 32,
        },
        "exaone4": _IN_TURN | {"family": "Exaone4"},
        "exaone-moe": _IN_TURN | _FEW_EXPERTS | {"family": "ExaoneMoe"},
        "flex-olmo": {"family": "FlexOlmo", "num_experts": 4, "num_experts_per_tok": 2},
        "gemma": {"family": "Gemma"},
        "gemma2": _IN_TURN
        | {"family": "Gemma2", "query_pre_attn_scalar": 24}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
        "glm": {"family": "Glm"},
        "glm4": {"family": "Glm4"},
        "glm4.7-flash": _DEEPSEEK | {"family": "Glm4MoeLite", "q_lora_rank": 48},
        "gpt2": {"family": "GPT2", "scale_attn_by_inverse_layer_idx": True},
        "gpt-bigcode": {"family": "GPTBigCode", "num_key_value_heads": 1},
        "gpt-neox": {"family": "GPTNeoX"},
        "granite": _GRANITE | _BIASES | {"family": "Granite"},
        "granite-moe": _GRANITE | {"family": "GraniteMoe", "num_local_experts": 4},
        "granite-swa": _GRANITE | _IN_TURN | {"family": "GraniteSWA", "layer_rope_theta": [100.0, 0, 500.0]},
        "hunyuan3": _FEW_EXPERTS | {"family": "HYV3"},
        "hyperclovax": _GRANITE | {"family": "HyperCLOVAX"},
        "jais2": {"family": "Jais2"},
        "lfm2-moe": _FEW_EXPERTS
        | {"family": "Lfm2Moe", "layer_types": ["conv", _FULL, "conv"], "num_dense_layers": 1},
        "mellum": _IN_TURN | _FEW_EXPERTS | {"family": "Mellum"},
        "ministral3": {"family": "Ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
        "nemotron": _BIASES | {"family": "Nemotron"},
        "olmo2": {"family": "Olmo2"},
        "olmo3": _IN_TURN
        | {"family": "Olmo3"}
        | {"rope_parameters": {_SLIDING: {"rope_type": "default", "rope_theta": 100.0}, _FULL: _YARN}},
        "olmoe": {"family": "Olmoe", "num_experts": 4, "num_experts_per_tok": 2},
        "phi3": {
            "family": "Phi3",
            "sliding_window": WINDOW,
            "original_max_position_embeddings": 256,
            "rope_parameters": LONG_ROPE,
        },
        "qwen2-moe": HYBRID_EXPERTS | {"family": "Qwen2Moe", "mlp_only_layers": [1]},
        "seed-oss": {"family": "SeedOss", "mlp_bias": True},
        "smollm3": {"family": "SmolLM3", "no_rope_layer_interval": 2},
        "stablelm": {"family": "StableLm", "use_qkv_bias": True},
        "starcoder2": {"family": "Starcoder2", "sliding_window": WINDOW},
        "vaultgemma": _IN_TURN
        | {"family": "VaultGemma", "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 24},
    }.items()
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
_GEMMA4_26B_TEXT = {
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 5,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_GEMMA4_31B_TEXT = _GEMMA4_26B_TEXT | {
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 10,
    "enable_moe_block": False,
}
_GEMMA4_VISION = {
    "num_hidden_layers": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
_GLM_47 = {
    "num_hidden_layers": 92,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 160,
    "first_k_dense_replace": 3,
}
_KIMI_K2 = _DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 163840,
}
_MISTRAL_SMALL = {
    "model_type": "mistral",
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "head_dim": 128,
    "sliding_window": None,
    "vocab_size": 131072,
}
_QWEN3_32B = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_QWEN35_397B = {
    "num_hidden_layers": 60,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "max_position_embeddings": 262144,
}
_V4_FLASH = {
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
_V4_PRO = _V4_FLASH | {
    "num_hidden_layers": 61,
    "compress_ratios": [128, *[128, 4] * 30, 0],
    "hidden_size": 7168,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "num_attention_heads": 128,
    "o_groups": 16,
    "q_lora_rank": 1536,
    "index_topk": 1024,
}
_K3_FULL_LAYERS = [*range(4, 93, 4), 93]
_KIMI_K3 = (
    _LATENT_SIZES
    | _K3_KEYS
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 93,
        "hidden_size": 7168,
        "intermediate_size": 33792,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "first_k_dense_replace": 1,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "n_group": 1,
        "num_attention_heads": 96,
        "num_key_value_heads": 96,
        "attn_res_block_size": 12,
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "vocab_size": 163840,
        "linear_attn_config": _K3_KDA
        | {"num_heads": 96, "head_dim": 128, "full_attn_layers": _K3_FULL_LAYERS}
        | {"kda_layers": [layer for layer in range(1, 93) if layer not in _K3_FULL_LAYERS]},
    }
)
_NEMOTRON_NANO = {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "max_position_embeddings": 262144,
}
_NEMOTRON_SUPER = _NEMOTRON_NANO | {
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
    "hidden_size": 4096,
    "mamba_num_heads": 128,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
}
_MINIMAX_M3 = {
    "partial_rotary_factor": 0.5,
    "moe_layer_freq": [0] * 3 + [1] * 57,
    "sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 57},
}
_UNTIED = {"tie_word_embeddings": False}
FULL_SIZE = {
    name: {"architectures": [architecture], **sizes}
    for name, architecture, sizes in [
        ("qwen3-30b-a3b", "Qwen3MoeForCausalLM", _QWEN3_30B),
        ("mixtral-8x7b", "MixtralForCausalLM", _MIXTRAL_8X7B),
        ("deepseek-v2", "DeepseekV2ForCausalLM", _DEEPSEEK_V2),
        ("deepseek-v3", "DeepseekV3ForCausalLM", _DEEPSEEK_V3),
        ("gemma-3-27b", "Gemma3ForConditionalGeneration", {"text_config": _GEMMA3_27B_TEXT}),
        (
            "gemma-4-e2b",
            "Gemma4ForConditionalGeneration",
            {"text_config": _GEMMA4_E2B_TEXT, "vision_config": {"use_clipped_linears": True}},
        ),
        (
            "gemma-4-26b",
            "Gemma4ForConditionalGeneration",
            {"text_config": _GEMMA4_26B_TEXT, "vision_config": _GEMMA4_VISION},
        ),
        (
            "gemma-4-31b",
            "Gemma4ForConditionalGeneration",
            {"text_config": _GEMMA4_31B_TEXT, "vision_config": _GEMMA4_VISION},
        ),
        (
            "gpt-oss-120b",
            "GptOssForCausalLM",
            {},
        ),  # transformers' defaults are this model's, and the next one's.
        ("minimax-m2", "MiniMaxM2ForCausalLM", {"rotary_dim": 64}),
        ("qwen3-next-80b", "Qwen3NextForCausalLM", {}),
        ("qwen3.5-9b", "Qwen3_5ForConditionalGeneration", {"vision_config": {"out_hidden_size": 4096}}),
        (
            "qwen3.5-397b",
            "Qwen3_5MoeForConditionalGeneration",
            {"text_config": _QWEN35_397B, "vision_config": {"out_hidden_size": 4096}},
        ),
        ("deepseek-v3.2", "DeepseekV32ForCausalLM", {"num_nextn_predict_layers": 1}),
        ("glm-5", "GlmMoeDsaForCausalLM", {"num_nextn_predict_layers": 1}),
        (
            "glm-5.2",
            "GlmMoeDsaForCausalLM",
            {"num_nextn_predict_layers": 1, "index_topk_freq": 4, "index_skip_topk_offset": 3},
        ),
        ("llama-4-scout", "Llama4ForConditionalGeneration", {"text_config": {}}),
        ("deepseek-v4-flash", "DeepseekV4ForCausalLM", _V4_FLASH),
        ("deepseek-v4-pro", "DeepseekV4ForCausalLM", _V4_PRO),
        ("kimi-linear", "KimiLinearForCausalLM", {}),
        ("kimi-k3", "KimiK3ForConditionalGeneration", {"text_config": _KIMI_K3}),
        ("nemotron-3-nano", "NemotronHForCausalLM", _NEMOTRON_NANO),
        ("nemotron-3-super", "NemotronHForCausalLM", _NEMOTRON_SUPER),
        ("minimax-m3", "MiniMaxM3SparseForConditionalGeneration", {"text_config": _MINIMAX_M3}),
        ("mimo-v2-flash", "MiMoV2FlashForCausalLM", {}),
        ("muse-glimmer", "MuseGlimmerForConditionalGeneration", {"text_config": {}}),
        ("gemma-2-2b", "Gemma2ForCausalLM", {}),
        ("gpt2", "GPT2LMHeadModel", {}),
        ("command-r", "Cohere2ForCausalLM", {}),
        ("lfm2", "Lfm2ForCausalLM", {"hidden_size": 2048, "full_attn_idxs": [2, 5, 8]}),
        ("glm-4.7", "Glm4MoeForCausalLM", _GLM_47),
        ("kimi-k2", "DeepseekV3ForCausalLM", _KIMI_K2),
        ("kimi-k2.5", "KimiK25ForConditionalGeneration", {"text_config": _KIMI_K2, **_UNTIED}),
        ("mistral-small-3.2", "Mistral3ForConditionalGeneration", {"text_config": _MISTRAL_SMALL, **_UNTIED}),
        (
            "qwen3-vl-32b",
            "Qwen3VLForConditionalGeneration",
            {"text_config": _QWEN3_32B, "vision_config": {"out_hidden_size": 5120}},
        ),
        (
            "qwen3-vl-30b-a3b",
            "Qwen3VLMoeForConditionalGeneration",
            {"text_config": _QWEN3_30B, "vision_config": {"out_hidden_size": 2048}},
        ),
    ]
}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
V4_FP4 = BLOCK_FP8 | {"expert_dtype": "fp4"}
QWEN35_FP8 = {
    "quantization_config": BLOCK_FP8["quantization_config"]
    | {"modules_to_not_convert": ["in_proj_a", "in_proj_b"]}
}
MXFP4 = {
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_FP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
FP4_EXPERTS = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": {"targets": ["Linear"], "weights": _FP4}},
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }
}
INT4_EXPERTS = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }
}
