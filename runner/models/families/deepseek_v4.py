"""DeepSeek-V4: compressed attention, several residual streams, and some experts chosen by a table."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.loading.naming import Naming
from podline.runner.loading.quantization import FP8, Quantization, parse_quantization, with_short_names
from podline.runner.models.config import BlockConfig, Experts, HyperConnections, Json, ModelConfig, Wiring
from podline.runner.models.families.common import (
    SLIDING,
    attention,
    by_layer,
    decoder,
    mlp,
    of_layer_type,
    refuse,
    require,
    size,
)
from podline.runner.models.gating import Clamped
from podline.runner.models.mixer_config import CompressedAttentionConfig, IndexerConfig

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_SCORINGS = "sqrtsoftplus", "sigmoid"


def deepseek_v4(raw: Json) -> ModelConfig:
    require(raw, num_key_value_heads=1, n_shared_experts=1, norm_topk_prob=True, hidden_act="silu")
    require(raw, topk_method="noaux_tc")
    refuse(raw, "attention_bias", "mlp_bias")
    if raw["scoring_func"] not in _SCORINGS:
        raise SetupError(f"The scoring_func {raw['scoring_func']!r} is not supported.")
    experts = Experts(
        size(raw, "n_routed_experts"),
        size(raw, "num_experts_per_tok"),
        normalize=True,
        gain=raw["routed_scaling_factor"],
        scoring=raw["scoring_func"],
        shared_size=size(raw, "moe_intermediate_size"),
    )
    routings = {
        "moe": replace(experts, correction="gate.e_score_correction_bias"),
        "hash_moe": replace(experts, hash_table="gate.tid2eid"),
    }
    sparse = mlp(
        raw, "moe_intermediate_size", gating=Clamped(raw["swiglu_limit"]), projections=("w1", "w3", "w2")
    )
    kinds = (
        by_layer(raw, "layer_types", SLIDING, _SPARSE, _HEAVY),
        by_layer(raw, "mlp_layer_types", *routings),
    )
    return decoder(
        raw,
        (
            BlockConfig(_attention(raw, kind), replace(sparse, experts=routings[routing]))
            for kind, routing in zip(*kinds, strict=True)
        ),
        wiring=Wiring(
            streams=HyperConnections(size(raw, "hc_mult"), size(raw, "hc_sinkhorn_iters"), raw["hc_eps"])
        ),
        naming=Naming(renames=((r"^model\.", ""),)),  # transformers' renames are for names without it.
        spare_tensors=(r"(model\.)?mtp\..*",),
        quantization=_quantization(raw),
    )


def _attention(raw: Json, kind: str) -> CompressedAttentionConfig:
    unread = dict.fromkeys(
        ("partial_rotary_factor", "original_max_position_embeddings")
    )  # but within each RoPE
    own = of_layer_type(raw, "main" if kind == SLIDING else "compress") | unread
    plain = attention(
        own, partial_rope=True, interleaved=True, window=size(raw, "sliding_window"), output="o_b_proj"
    )
    if plain.heads % size(raw, "o_groups"):
        raise SetupError("The model's o_groups must divide its num_attention_heads.")
    heads, head_dim, picks = (size(raw, f"index_{name}") for name in ("n_heads", "head_dim", "topk"))
    if head_dim < plain.rotary_dim or head_dim % 2:
        raise SetupError("The model's index_head_dim must be even, and no less than its qk_rope_head_dim.")
    return CompressedAttentionConfig(
        **vars(
            replace(plain, indexer=IndexerConfig(heads, head_dim, picks, True) if kind == _SPARSE else None)
        ),
        query_rank=size(raw, "q_lora_rank"),
        groups=raw["o_groups"],
        group_rank=size(raw, "o_lora_rank"),
        rate=0 if kind == SLIDING else size(raw["compress_rates"], kind),
    )


def _quantization(raw: Json) -> Quantization | None:
    if not (stored := raw.get("quantization_config")) or (found := parse_quantization(stored)).dtype != FP8:
        return None  # Others' formats have the usual names.
    if (experts := stored.get("expert_dtype") or "fp8") not in ("fp4", "fp8"):
        raise SetupError(f"The expert_dtype {experts!r} is not supported. These are: fp4, fp8.")
    plain = *found.skipped, r".*\.compressor\.(indexer\.)?(kv|gate)_proj"
    return with_short_names(replace(found, skipped=plain), fp4_experts=experts == "fp4")
