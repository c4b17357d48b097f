"""Granite: Llama or Mixtral, with a factor on the embedding, the scores, each branch and the logits."""

from podline.runner.models.config import Experts, Json, MlpConfig, ModelConfig, Wiring
from podline.runner.models.families.common import alike, attention, mlp, size


def granite(raw: Json) -> ModelConfig:
    return _scaled(raw, mlp(raw, bias=raw["mlp_bias"]))


def granite_moe(raw: Json) -> ModelConfig:
    counts = size(raw, "num_local_experts"), size(raw, "num_experts_per_tok")
    experts = Experts(*counts, normalize=True, router="router")
    return _scaled(raw, mlp(raw, experts=experts, name="block_sparse_moe"))


def _scaled(raw: Json, own_mlp: MlpConfig) -> ModelConfig:
    return alike(
        raw,
        attention(raw, raw["attention_bias"], scale=raw["attention_multiplier"]),
        own_mlp,
        wiring=Wiring(gain=raw["residual_multiplier"]),
        embedding_gain=raw["embedding_multiplier"],
        logit_gain=1 / raw["logits_scaling"],
    )
