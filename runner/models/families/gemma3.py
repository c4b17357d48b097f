"""Gemma 3's text model: five sliding layers to each full one, and norms on both sides of everything."""

from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Json, MlpConfig, ModelConfig
from podline.runner.models.families.common import (
    SLIDING,
    attention,
    decoder,
    layer_types,
    mlp,
    refuse,
    size,
    without_encoder,
)


def gemma3(raw: Json) -> ModelConfig:
    refuse(raw, "attn_logit_softcapping", "use_bidirectional_attention")

    def block(kind: str) -> BlockConfig:
        own = {**raw, "rope_parameters": rope_for(raw, kind)}
        window = raw["sliding_window"] if kind == SLIDING else None
        scale = raw["query_pre_attn_scalar"] ** -0.5
        return BlockConfig(
            attention(own, raw["attention_bias"], scale=scale, window=window, qk_norm=True), gemma_mlp(raw)
        )

    return gemma_decoder(raw, list(map(block, layer_types(raw))), norm_offset=1.0)


def text_of_gemma3(raw: Json) -> ModelConfig:
    # Here transformers leaves it out, and vLLM doesn't.
    refuse(raw["text_config"], "final_logit_softcapping")
    return without_encoder(raw, gemma3(raw["text_config"]))


def rope_for(raw: Json, kind: str) -> Json:
    if not (rope := raw["rope_parameters"].get(kind)):
        raise SetupError(f"The model's rope_parameters, or its rope_scaling, must have a part for {kind}.")
    return rope


def gemma_mlp(raw: Json) -> MlpConfig:
    return mlp(raw, activation_key="hidden_activation")


def gemma_decoder(raw: Json, blocks: list[BlockConfig], **differences: Any) -> ModelConfig:
    return decoder(
        raw,
        blocks,
        stretches=False,
        output_norms=True,
        embedding_gain=size(raw, "hidden_size") ** 0.5,
        logit_cap=raw.get("final_logit_softcapping"),
        **differences,
    )
