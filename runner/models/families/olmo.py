"""OLMo 2 and 3, and EXAONE 4, which norm what a branch gives and not what it reads. And OLMoE."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig, Wiring
from podline.runner.models.families.common import (
    alike,
    attention,
    decoder,
    layer_types,
    mlp,
    of_layer_type,
    refuse,
    size,
    windows,
)

_NORMS_AFTER = Wiring(None, None, "post_attention_layernorm", "post_feedforward_layernorm")


def olmo2(raw: Json) -> ModelConfig:
    mixer = attention(raw, raw["attention_bias"], norm_across_heads=True)
    return alike(raw, mixer, mlp(raw), wiring=_NORMS_AFTER)


def olmo3(raw: Json) -> ModelConfig:
    mixers = (
        attention(of_layer_type(raw, kind), raw["attention_bias"], norm_across_heads=True, window=window)
        for kind, window in zip(layer_types(raw), windows(raw), strict=True)
    )
    return decoder(raw, (BlockConfig(mixer, mlp(raw)) for mixer in mixers), wiring=_NORMS_AFTER)


def olmoe(raw: Json) -> ModelConfig:
    refuse(raw, "clip_qkv")
    experts = Experts(size(raw, "num_experts"), size(raw, "num_experts_per_tok"), raw["norm_topk_prob"])
    return alike(
        raw, attention(raw, raw["attention_bias"], norm_across_heads=True), mlp(raw, experts=experts)
    )


def exaone4(raw: Json) -> ModelConfig:
    """Where some layers slide, only those have RoPE."""
    mixers = (
        attention(raw, has_rope=window == raw["sliding_window"], qk_norm=True, window=window)
        for window in windows(raw)
    )
    return decoder(raw, (BlockConfig(mixer, mlp(raw)) for mixer in mixers), wiring=_NORMS_AFTER)
