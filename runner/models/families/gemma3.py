"""Gemma 3's text model: five sliding layers to each full one, and norms on both sides of everything."""

from dataclasses import replace
from typing import Any

from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    SLIDING,
    attention,
    decoder,
    layer_types,
    layers,
    mlp,
    refuse,
    size,
)

# Published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def gemma3(raw: Json) -> ModelConfig:
    raw = {**_DEFAULTS, **raw}
    refuse(raw, "attn_logit_softcapping", "use_bidirectional_attention")
    ropes = raw.get("rope_parameters") or {
        FULL: {"rope_theta": raw["rope_theta"], **(raw.get("rope_scaling") or {})},
        SLIDING: {"rope_theta": raw["rope_local_base_freq"]},
    }

    def block(kind: str) -> BlockConfig:
        own = {**raw, "rope_scaling": ropes[kind]}
        window = raw["sliding_window"] if kind == SLIDING else None
        scale = raw["query_pre_attn_scalar"] ** -0.5
        return BlockConfig(attention(own, scale=scale, window=window, qk_norm=True), mlp(raw))

    return gemma_decoder(raw, list(map(block, gemma_layer_types(raw))), norm_offset=1.0)


def text_of_gemma3(raw: Json) -> ModelConfig:
    return replace(
        gemma3(raw.get("text_config") or {}),
        prefix="language_model.model",
        head="language_model.lm_head",
        spare_tensors=(r"(vision_tower|multi_modal_projector)\..*",),
    )


def gemma_layer_types(raw: Json) -> list[str]:
    period = size(raw, "sliding_window_pattern", 6)
    return layer_types(raw, (SLIDING if (layer + 1) % period else FULL for layer in layers(raw)))


def gemma_decoder(raw: Json, blocks: list[BlockConfig], **differences: Any) -> ModelConfig:
    return decoder(
        raw,
        blocks,
        context_length=size(raw, "max_position_embeddings"),
        output_norms=True,
        embedding_gain=size(raw, "hidden_size") ** 0.5,
        logit_cap=raw.get("final_logit_softcapping"),
        **differences,
    )
