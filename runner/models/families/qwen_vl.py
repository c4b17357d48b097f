"""Qwen2.5-VL and Qwen3-VL: Qwen's decoders with three positions for each token, behind their own encoders."""

from collections.abc import Callable
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families.common import FULL, layers, require
from podline.runner.models.families.qwen import qwen2, qwen3, qwen3_moe
from podline.runner.vision.config import Qwen3Vision, Qwen25Vision, VisionConfig


def qwen2_5_vl(raw: Json) -> ModelConfig:
    model = qwen2(raw["text_config"])
    sections, waves = _sections(raw, [16, 24, 24]), model.blocks[0].attention.head_dim // 2
    if sum(sections) != waves:
        raise SetupError(f"The model's mrope_section must be three numbers that add up to {waves}.")
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return _with_images(raw, model, axes, Qwen25Vision.parse(raw))


def qwen3_vl(raw: Json, text: Callable[[Json], ModelConfig] = qwen3) -> ModelConfig:
    config, vision = raw["text_config"], Qwen3Vision.parse(raw)
    require(config["rope_parameters"], mrope_interleaved=True)
    require(config, norm_topk_prob=True)
    fixed = {"layer_types": [FULL] * len(layers(config)), "sliding_window": None, "norm_topk_prob": True}
    model, sections = (
        replace(text({**config, **fixed}), prefix="model.language_model"),
        _sections(raw, [24, 20, 20]),
    )
    waves = range(model.blocks[0].attention.head_dim // 2)
    return _with_images(raw, model, [wave % 3 * (wave // 3 < sections[wave % 3]) for wave in waves], vision)


def qwen3_vl_moe(raw: Json) -> ModelConfig:
    return qwen3_vl(raw, qwen3_moe)


def _sections(raw: Json, default: list[int]) -> list[int]:
    sections = raw["text_config"]["rope_parameters"].get("mrope_section", default)
    if len(sections) != 3 or not all(type(count) is int and count >= 0 for count in sections):
        raise SetupError(f"The model's mrope_section must be three whole numbers, not {sections!r}.")
    return sections


def _with_images(raw: Json, model: ModelConfig, axes: list[int], vision: VisionConfig) -> ModelConfig:
    blocks = (
        replace(b, attention=replace(b.attention, rope=replace(b.attention.rope, axes=tuple(axes))))
        for b in model.blocks
    )
    return replace(model, blocks=tuple(blocks), tied_embeddings=raw["tie_word_embeddings"], vision=vision)
