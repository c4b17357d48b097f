"""Qwen2 and Qwen3, with experts or without, and their VL models.

Those are the same decoders with three positions for each token, behind their own encoders.
"""

from collections.abc import Callable
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, MlpConfig, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    attention,
    attentions_by_type,
    decoder,
    layers,
    listed_mlps,
    mlp,
    require,
    size,
    windows,
    with_spare_layers,
)
from podline.runner.vision.config import Qwen3Vision, Qwen25Vision, VisionConfig


def qwen2(raw: Json) -> ModelConfig:
    attentions = (attention(raw, qkv_bias=True, output_bias=False, window=each) for each in windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3(raw: Json) -> ModelConfig:
    attentions = (attention(raw, raw["attention_bias"], qk_norm=True, window=each) for each in windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3_moe(raw: Json) -> ModelConfig:
    count = size(raw, "num_local_experts")
    experts = Experts(count, size(raw, "num_experts_per_tok"), normalize=raw["norm_topk_prob"])
    mixer = attention(raw, raw["attention_bias"], qk_norm=True, window=raw["sliding_window"])
    mlps = sparse_in_steps(raw, mlp(raw, "moe_intermediate_size", experts=experts))
    return decoder(raw, (BlockConfig(mixer, each) for each in mlps))


def qwen2_moe(raw: Json) -> ModelConfig:
    mixers = (attention(raw, qkv_bias=raw["qkv_bias"], window=each) for each in windows(raw))
    mlps = sparse_in_steps(raw, with_gated_shared_expert(raw, raw["norm_topk_prob"]))
    return decoder(raw, map(BlockConfig, mixers, mlps))


def mellum(raw: Json) -> ModelConfig:
    """Qwen3-MoE, in which sliding and full layers each have their own RoPE."""
    counts = size(raw, "num_local_experts"), size(raw, "num_experts_per_tok")
    mlps = listed_mlps(
        raw, mlp(raw, "moe_intermediate_size", experts=Experts(*counts, raw["norm_topk_prob"]))
    )
    mixers = attentions_by_type(raw, qk_norm=True)
    return with_spare_layers(
        decoder(raw, map(BlockConfig, mixers, mlps)), raw.get("num_nextn_predict_layers")
    )


def sparse_in_steps(raw: Json, sparse: MlpConfig) -> list[MlpConfig]:
    dense_layers, step = raw["mlp_only_layers"], size(raw, "decoder_sparse_step")
    return [mlp(raw) if layer in dense_layers or (layer + 1) % step else sparse for layer in layers(raw)]


def with_gated_shared_expert(raw: Json, normalize: bool) -> MlpConfig:
    counts = size(raw, "num_experts"), size(raw, "num_experts_per_tok")
    shared_size = size(raw, "shared_expert_intermediate_size")
    experts = Experts(
        *counts, normalize, shared_size=shared_size, shared_name="shared_expert", shared_gate=True
    )
    return mlp(raw, "moe_intermediate_size", experts=experts)


def qwen2_5_vl(raw: Json) -> ModelConfig:
    model = qwen2(raw["text_config"])
    sections, waves = _sections(raw, [16, 24, 24]), model.attentions[0].rotary_dim // 2
    if sum(sections) != waves:
        raise SetupError(f"The model's mrope_section must be three numbers that add up to {waves}.")
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return _with_images(raw, model, axes, Qwen25Vision.parse(raw))


def qwen3_vl(raw: Json, text: Callable[[Json], ModelConfig] = qwen3) -> ModelConfig:
    config, vision = raw["text_config"], Qwen3Vision.parse(raw)
    require(config, norm_topk_prob=True)
    fixed = {"layer_types": [FULL] * len(layers(config)), "sliding_window": None, "norm_topk_prob": True}
    return with_interleaved_positions(raw, text({**config, **fixed}), [24, 20, 20], vision)


def qwen3_vl_moe(raw: Json) -> ModelConfig:
    return qwen3_vl(raw, qwen3_moe)


def with_interleaved_positions(
    raw: Json, text: ModelConfig, usual: list[int], vision: VisionConfig
) -> ModelConfig:
    require(raw["text_config"]["rope_parameters"], mrope_interleaved=True)
    sections, waves = _sections(raw, usual), range(text.attentions[0].rotary_dim // 2)
    axes = [wave % 3 * (wave // 3 < sections[wave % 3]) for wave in waves]
    return _with_images(raw, replace(text, prefix="model.language_model"), axes, vision)


def _sections(raw: Json, default: list[int]) -> list[int]:
    sections = raw["text_config"]["rope_parameters"].get("mrope_section", default)
    if len(sections) != 3 or not all(type(count) is int and count >= 0 for count in sections):
        raise SetupError(f"The model's mrope_section must be three whole numbers, not {sections!r}.")
    return sections


def _with_images(raw: Json, model: ModelConfig, axes: list[int], vision: VisionConfig) -> ModelConfig:
    model = model.with_attentions(lambda each: replace(each, rope=replace(each.rope, axes=tuple(axes))))
    return replace(model, tied_embeddings=raw["tie_word_embeddings"], vision=vision)
