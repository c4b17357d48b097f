"""The OLMo and EXAONE families, most of which norm what a branch gives and not what it reads."""

from dataclasses import replace

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig, Wiring
from podline.runner.models.families.common import (
    alike,
    attention,
    attentions_by_type,
    decoder,
    listed_dense_layers,
    mlp,
    refuse,
    size,
    windows,
)
from podline.runner.models.families.deepseek import with_steered_experts
from podline.runner.models.mixer_config import AttentionConfig

_NORMS_AFTER = Wiring(None, None, "post_attention_layernorm", "post_feedforward_layernorm")


def olmo2(raw: Json) -> ModelConfig:
    mixer = attention(raw, raw["attention_bias"], norm_across_heads=True)
    return alike(raw, mixer, mlp(raw), wiring=_NORMS_AFTER)


def olmo3(raw: Json) -> ModelConfig:
    mixers = attentions_by_type(raw, norm_across_heads=True)
    return decoder(raw, (BlockConfig(mixer, mlp(raw)) for mixer in mixers), wiring=_NORMS_AFTER)


def olmoe(raw: Json) -> ModelConfig:
    refuse(raw, "clip_qkv")
    experts = Experts(size(raw, "num_experts"), size(raw, "num_experts_per_tok"), raw["norm_topk_prob"])
    return alike(
        raw, attention(raw, raw["attention_bias"], norm_across_heads=True), mlp(raw, experts=experts)
    )


def flex_olmo(raw: Json) -> ModelConfig:
    return replace(olmoe(raw), wiring=_NORMS_AFTER)


def exaone4(raw: Json) -> ModelConfig:
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in _exaone_mixers(raw)), wiring=_NORMS_AFTER)


def exaone_moe(raw: Json) -> ModelConfig:
    """Its experts are DeepSeek-V3's, under other keys."""
    raw = {**raw, "n_routed_experts": raw["num_experts"], "n_shared_experts": raw["num_shared_experts"]}
    mixers = _exaone_mixers(raw)
    mlps = (block.mlp for block in with_steered_experts(raw, mixers[0], listed_dense_layers(raw)).blocks)
    return decoder(raw, map(BlockConfig, mixers, mlps), spare_tensors=(r"mtp\..*",))


def _exaone_mixers(raw: Json) -> list[AttentionConfig]:
    """Where some layers slide, only those have RoPE."""
    slides = raw["sliding_window"] is not None
    return [
        attention(raw, has_rope=bool(each) or not slides, qk_norm=True, window=each) for each in windows(raw)
    ]
