"""Llama, and the many models that use its architecture."""

from dataclasses import replace

from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import (
    FUSED_GATE,
    alike,
    attention,
    decoder,
    mlp,
    rope_flags,
    text_part,
    ungated_mlp,
    windows,
)
from podline.runner.vision.config import Idefics3Vision


def llama(raw: Json) -> ModelConfig:
    return alike(raw, attention(raw, raw["attention_bias"]), mlp(raw, bias=raw["mlp_bias"]))


def smollm3(raw: Json) -> ModelConfig:
    """Every fourth layer has no RoPE."""
    mixers = (
        attention(raw, raw["attention_bias"], has_rope=flag, window=window)
        for flag, window in zip(rope_flags(raw), windows(raw), strict=True)
    )
    return decoder(raw, (BlockConfig(mixer, mlp(raw, bias=raw["mlp_bias"])) for mixer in mixers))


def seed_oss(raw: Json) -> ModelConfig:
    mixer = attention(raw, qkv_bias=raw["attention_bias"], output_bias=raw["attention_out_bias"])
    return alike(raw, mixer, mlp(raw, bias=raw["mlp_bias"]))


def phi3(raw: Json) -> ModelConfig:
    """Phi-3 and Phi-4, whose projections are fused."""
    mixer = attention(raw, partial_rope=True, window=raw["sliding_window"], fused="qkv_proj")
    return alike(raw, mixer, mlp(raw, projections=FUSED_GATE))


def arcee(raw: Json) -> ModelConfig:
    return alike(raw, attention(raw, raw["attention_bias"]), ungated_mlp(raw))


def cwm(raw: Json) -> ModelConfig:
    mixers = (attention(raw, window=window) for window in windows(raw))
    return decoder(raw, (BlockConfig(mixer, mlp(raw, bias=raw["mlp_bias"])) for mixer in mixers))


def idefics3(raw: Json) -> ModelConfig:
    """Idefics3 and SmolVLM: a Llama decoder behind a SigLIP encoder."""
    text = text_part(raw, "llama")
    tied = raw["tie_word_embeddings"]  # transformers doesn't heed the text part's own setting.
    return replace(
        llama(text), prefix="model.text_model", tied_embeddings=tied, vision=Idefics3Vision.parse(raw)
    )
