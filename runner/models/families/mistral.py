"""Mistral, whose layers may all slide, and Mixtral, its mixture of experts."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp, size


def mistral(raw: Json) -> ModelConfig:
    block = BlockConfig(attention(raw, window=raw.get("sliding_window", 4096)), mlp(raw))
    return decoder(raw, (block for _ in layers(raw)))


def mixtral(raw: Json) -> ModelConfig:
    raw = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, **raw}
    experts = Experts(size(raw, "num_local_experts"), size(raw, "num_experts_per_tok"), normalize=True)
    block = BlockConfig(
        attention(raw, window=raw.get("sliding_window")),
        mlp(raw, experts=experts, name="block_sparse_moe", projections=("w1", "w3", "w2")),
    )
    return decoder(raw, (block for _ in layers(raw)))
