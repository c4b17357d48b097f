"""Cohere's Command: attention and the MLP read one LayerNorm of the block's input, side by side."""

from podline.runner.models.config import BlockConfig, Json, ModelConfig, Wiring
from podline.runner.models.families.common import attention, decoder, layers, mlp, windows
from podline.runner.models.mixer_config import AttentionConfig


def cohere(raw: Json) -> ModelConfig:
    mixer = attention(
        raw, raw["attention_bias"], interleaved=True, qk_norm=raw["use_qk_norm"], norms_by_head=True
    )
    return _decoder(raw, [mixer for _ in layers(raw)])


def cohere2(raw: Json) -> ModelConfig:
    """Only the sliding layers have RoPE."""
    bias = raw["attention_bias"]
    return _decoder(
        raw,
        [attention(raw, bias, interleaved=True, has_rope=bool(each), window=each) for each in windows(raw)],
    )


def _decoder(raw: Json, mixers: list[AttentionConfig]) -> ModelConfig:
    return decoder(
        raw,
        (BlockConfig(mixer, mlp(raw)) for mixer in mixers),
        eps_key="layer_norm_eps",
        norm="layer_without_bias",
        wiring=Wiring(before_mlp="input_layernorm", parallel=True),
        logit_gain=raw["logit_scale"],
    )
