"""GLM-4, which is dense, and GLM-4.5 to 5.2, which have DeepSeek's experts and in part its attention."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig, Wiring
from podline.runner.models.families.common import (
    FUSED_GATE,
    alike,
    attention,
    by_layer,
    listed_dense_layers,
    mlp,
)
from podline.runner.models.families.deepseek import deepseek_v3, deepseek_v32, with_steered_experts


def glm(raw: Json) -> ModelConfig:
    mixer = attention(raw, partial_rope=True, interleaved=True, qkv_bias=raw["attention_bias"])
    return alike(raw, mixer, mlp(raw, projections=FUSED_GATE))


def glm4(raw: Json) -> ModelConfig:
    return replace(
        glm(raw), wiring=Wiring(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    )


def glm4_moe(raw: Json) -> ModelConfig:
    mixer = attention(raw, partial_rope=True, qkv_bias=raw["attention_bias"], qk_norm=raw["use_qk_norm"])
    return with_steered_experts(raw, mixer)


def glm4_moe_lite(raw: Json) -> ModelConfig:
    return deepseek_v3(raw, listed_dense_layers(raw))


def glm_moe_dsa(raw: Json) -> ModelConfig:
    """From GLM-5.2 on, a shared layer has no indexer, and reads what the last full layer has picked."""
    kinds, model = (
        by_layer(raw, "indexer_types", "full", "shared"),
        deepseek_v32(raw, interleaved_indexer=True),
    )
    if kinds[0] == "shared":
        raise SetupError("The model's indexer_types starts with a shared layer, which has no picks to read.")
    full = model.attentions[0]
    mixers = {"full": full, "shared": replace(full, indexer=None, borrowed_picks=full.picks)}
    blocks = (replace(block, attention=mixers[kind]) for block, kind in zip(model.blocks, kinds, strict=True))
    return replace(model, blocks=tuple(blocks))
