"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary attention that turns half of each head."""

from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families.common import attention
from podline.runner.models.families.deepseek import with_steered_experts


def glm4_moe(raw: Json) -> ModelConfig:
    mixer = attention(raw, partial_rope=True, qkv_bias=raw["attention_bias"], qk_norm=raw["use_qk_norm"])
    return with_steered_experts(raw, mixer)
