"""Mistral, whose layers may slide, and Mixtral, its mixture of experts."""

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    SLIDING,
    alike,
    attention,
    decoder,
    layers,
    mlp,
    refuse,
    size,
    text_part,
    windows,
    without_encoder,
)
from podline.runner.models.mixer_config import QueryGrowth

MIXTRAL_NAMES: Json = {"name": "block_sparse_moe", "projections": ("w1", "w3", "w2")}


def mistral(raw: Json) -> ModelConfig:
    attentions = (attention(raw, window=each) for each in windows(raw, (SLIDING for _ in layers(raw))))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def ministral3(raw: Json) -> ModelConfig:
    rope = raw["rope_parameters"]
    if (factor := rope.get("llama_4_scaling_beta")) is None:
        raise SetupError("The model's rope_parameters lack llama_4_scaling_beta.")
    growth = QueryGrowth(size(rope, "original_max_position_embeddings"), factor)
    return alike(raw, attention(raw, window=raw["sliding_window"], query_growth=growth), mlp(raw))


def text_of_mistral3(raw: Json) -> ModelConfig:
    text = text_part(raw, "mistral", "ministral3")
    if text["model_type"] == "ministral3":
        return without_encoder(raw, ministral3(text))
    if len({text["sliding_window"], *windows(text, (SLIDING for _ in layers(text)))}) > 1:
        refuse(text, "layer_types")  # Ambiguous: in a text_config, transformers ignores it.
    return without_encoder(raw, mistral(text))


def mixtral(raw: Json) -> ModelConfig:
    experts = Experts(size(raw, "num_local_experts"), size(raw, "num_experts_per_tok"), normalize=True)
    return alike(
        raw, attention(raw, window=raw["sliding_window"]), mlp(raw, experts=experts, **MIXTRAL_NAMES)
    )
