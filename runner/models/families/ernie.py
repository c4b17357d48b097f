"""ERNIE 4.5: Llama with interleaved RoPE, and experts whose softmax is steered by a bias."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    alike,
    attention,
    decoder,
    layers,
    mlp,
    refuse,
    require,
    size,
)


def ernie4_5(raw: Json) -> ModelConfig:
    return alike(raw, attention(raw, raw["use_bias"], interleaved=True), mlp(raw, bias=raw["use_bias"]))


def ernie4_5_moe(raw: Json) -> ModelConfig:
    refuse(raw, "use_bias")
    require(raw, moe_norm_min=1e-12)
    experts = Experts(
        size(raw, "moe_num_experts"),
        size(raw, "moe_k"),
        normalize=True,
        shared_size=raw["moe_num_shared_experts"] * size(raw, "moe_intermediate_size"),
        correction="moe_statics.e_score_correction_bias",
        correction_is_row=True,
    )
    mixer, sparse = attention(raw, interleaved=True), mlp(raw, "moe_intermediate_size", experts=experts)

    def block(layer: int) -> BlockConfig:
        is_within = raw["moe_layer_start_index"] <= layer <= raw["moe_layer_end_index"]
        is_sparse = is_within and (layer + 1) % size(raw, "moe_layer_interval") == 0
        return BlockConfig(mixer, sparse if is_sparse else mlp(raw))

    return decoder(raw, map(block, layers(raw)), spare_tensors=(r"model\.mtp_.*",))
