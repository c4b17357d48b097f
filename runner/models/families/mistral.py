"""Mistral, whose layers may slide, and Mixtral, its mixture of experts."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import SLIDING, attention, decoder, layer_types, layers, mlp, size


def mistral(raw: Json) -> ModelConfig:
    kinds = layer_types(raw, (SLIDING for _ in layers(raw)))
    attentions = (attention(raw, window=raw["sliding_window"] if kind == SLIDING else None) for kind in kinds)
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def mixtral(raw: Json) -> ModelConfig:
    experts = Experts(size(raw, "num_local_experts"), size(raw, "num_experts_per_tok"), normalize=True)
    block = BlockConfig(
        attention(raw, window=raw["sliding_window"]),
        mlp(raw, experts=experts, name="block_sparse_moe", projections=("w1", "w3", "w2")),
    )
    return decoder(raw, (block for _ in layers(raw)))
