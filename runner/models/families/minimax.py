"""MiniMax-M2: Mixtral's shape, with steered experts and one norm across all heads."""

from podline.runner.models.config import Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    alike,
    attention,
    layers,
    mlp,
    refuse,
    require,
    size,
    with_spare_layers,
)
from podline.runner.models.families.mistral import MIXTRAL_NAMES


def minimax_m2(raw: Json) -> ModelConfig:
    require(raw, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    require(raw, attn_type_list=[1] * len(layers(raw)))
    refuse(raw, "shared_intermediate_size")
    experts = Experts(
        size(raw, "num_local_experts"),
        size(raw, "num_experts_per_tok"),
        normalize=True,
        scoring="sigmoid",
        correction="e_score_correction_bias",
    )
    mixer = attention(raw, partial_rope=True, norm_across_heads=True)
    return with_spare_layers(
        alike(raw, mixer, mlp(raw, experts=experts, **MIXTRAL_NAMES)), raw.get("num_mtp_modules")
    )
