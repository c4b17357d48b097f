"""Granite and HyperCLOVA X: Llama or Mixtral, with factors on the embedding, scores, branches and logits."""

from dataclasses import replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig, Wiring
from podline.runner.models.families.common import attention, decoder, layers, mlp, size, windows
from podline.runner.models.mixer_config import AttentionConfig


def granite(raw: Json) -> ModelConfig:
    return _scaled(raw, [BlockConfig(_attention(raw), mlp(raw, bias=raw["mlp_bias"]))] * len(layers(raw)))


def granite_moe(raw: Json) -> ModelConfig:
    counts = size(raw, "num_local_experts"), size(raw, "num_experts_per_tok")
    sparse = mlp(raw, experts=Experts(*counts, normalize=True, router="router"), name="block_sparse_moe")
    return _scaled(raw, [BlockConfig(_attention(raw), sparse)] * len(layers(raw)))


def granite_swa(raw: Json) -> ModelConfig:
    """Each layer has a RoPE base of its own, or with 0 no RoPE."""
    if len(thetas := raw["layer_rope_theta"]) != len(layers(raw)):
        raise SetupError("The model's layer_rope_theta must give a number for each of its layers.")

    def block(theta: float, window: int | None) -> BlockConfig:
        own = {**raw, "rope_parameters": raw["rope_parameters"] | {"rope_theta": theta}}
        mixer = _attention(own, has_rope=bool(theta), window=window, sinks=True)
        return BlockConfig(mixer, mlp(raw, bias=raw["mlp_bias"]))

    return _scaled(raw, list(map(block, thetas, windows(raw))))


def hyperclovax(raw: Json) -> ModelConfig:
    model = replace(granite(raw), logit_gain=raw["logits_scaling"])
    if not raw["use_post_norm"]:
        return model
    return replace(model, wiring=replace(model.wiring, after_mixer="post_norm1", after_mlp="post_norm2"))


def _attention(raw: Json, **differences: Any) -> AttentionConfig:
    return attention(raw, raw["attention_bias"], scale=raw["attention_multiplier"], **differences)


def _scaled(raw: Json, blocks: list[BlockConfig]) -> ModelConfig:
    return decoder(
        raw,
        blocks,
        wiring=Wiring(gain=raw["residual_multiplier"]),
        embedding_gain=raw["embedding_multiplier"],
        logit_gain=1 / raw["logits_scaling"],
    )
