"""Hunyuan 3: Qwen3's attention, with steered experts beside a shared one."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    attention,
    decoder,
    listed_mlps,
    mlp,
    refuse,
    size,
    with_spare_layers,
)


def hy_v3(raw: Json) -> ModelConfig:
    refuse(raw, "mlp_bias")
    experts = Experts(
        size(raw, "num_experts"),
        size(raw, "num_experts_per_tok"),
        normalize=True,
        gain=raw["router_scaling_factor"],
        scoring="sigmoid",
        shared_size=size(raw, "num_shared_experts") * size(raw, "moe_intermediate_size"),
        correction="e_score_correction_bias",
    )
    mixer = attention(raw, raw["attention_bias"], qk_norm=True)
    mlps = listed_mlps(raw, mlp(raw, "moe_intermediate_size", experts=experts))
    model = decoder(raw, (BlockConfig(mixer, each) for each in mlps))
    return with_spare_layers(model, raw.get("num_nextn_predict_layers"))
