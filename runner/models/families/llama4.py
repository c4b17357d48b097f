"""Llama 4's text model. Most layers have RoPE and see only their own chunk, and the others have neither."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    attention,
    by_layer,
    decoder,
    layers,
    mlp,
    require,
    rope_flags,
    size,
    without_encoder,
)
from podline.runner.models.mixer_config import QueryGrowth

_CHUNKED = "chunked_attention"


def llama4(raw: Json) -> ModelConfig:
    require(raw, num_experts_per_tok=1)
    kinds, turns = by_layer(raw, "layer_types", _CHUNKED, FULL), rope_flags(raw)
    chunk = size(raw, "attention_chunk_size") if _CHUNKED in kinds else 1
    if chunk.bit_count() != 1:
        raise SetupError(f"The model's attention_chunk_size must be a power of two, not {chunk}.")
    growth = (
        QueryGrowth(size(raw, "floor_scale"), raw["attn_scale"], 1)
        if raw["attn_temperature_tuning"]
        else None
    )
    experts = Experts(
        size(raw, "num_local_experts"),
        chosen=1,
        normalize=False,
        scoring="sigmoid",
        router="router",
        shared_size=size(raw, "intermediate_size"),
        shared_name="shared_expert",
        weighs_input=True,
    )
    dense, sparse = (
        mlp(raw, "intermediate_size_mlp", name="feed_forward"),
        mlp(raw, experts=experts, name="feed_forward"),
    )

    def block(layer: int) -> BlockConfig:
        mixer = attention(raw, raw["attention_bias"], interleaved=True, has_rope=turns[layer])
        if not turns[layer]:
            mixer = replace(mixer, query_growth=growth)
        elif raw["use_qk_norm"]:  # That norm comes after RoPE, and so undoes its amplitude.
            mixer = replace(mixer, unit_heads=True, rope=replace(mixer.rope, amplitude=1.0))
        if kinds[layer] == _CHUNKED:
            mixer = replace(mixer, window=chunk, chunked=True)
        return BlockConfig(mixer, sparse if layer in raw["moe_layers"] else dense)

    return decoder(raw, map(block, layers(raw)), transposed_experts=True)


def text_of_llama4(raw: Json) -> ModelConfig:
    text = llama4(raw["text_config"])
    return replace(without_encoder(raw, text), tied_embeddings=text.tied_embeddings)
