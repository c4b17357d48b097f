"""GLM-4.5 to 5: DeepSeek's experts, with attention that turns half of each head, or with DeepSeek-V3.2's."""

from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families.common import attention, by_layer
from podline.runner.models.families.deepseek import deepseek_v32, with_steered_experts


def glm4_moe(raw: Json) -> ModelConfig:
    mixer = attention(raw, partial_rope=True, qkv_bias=raw["attention_bias"], qk_norm=raw["use_qk_norm"])
    return with_steered_experts(raw, mixer)


def glm_moe_dsa(raw: Json) -> ModelConfig:
    by_layer(raw, "indexer_types", "full")
    return deepseek_v32(raw, interleaved_indexer=True)
