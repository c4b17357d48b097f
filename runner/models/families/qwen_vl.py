"""Qwen2.5-VL: a Qwen2 decoder with three positions for each token, behind its own encoder."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families.qwen import qwen2
from podline.runner.vision.config import Qwen25Vision


def qwen2_5_vl(raw: Json) -> ModelConfig:
    model, rope = qwen2(raw["text_config"]), raw["text_config"]["rope_parameters"]
    sections, waves = tuple(rope.get("mrope_section", (16, 24, 24))), model.blocks[0].attention.head_dim // 2
    if len(sections) != 3 or not all(type(n) is int and n >= 0 for n in sections) or sum(sections) != waves:
        raise SetupError(f"The model's mrope_section must be three numbers that add up to {waves}.")
    blocks = (
        replace(b, attention=replace(b.attention, rope=replace(b.attention.rope, sections=sections)))
        for b in model.blocks
    )
    tied = raw["tie_word_embeddings"]
    return replace(model, blocks=tuple(blocks), tied_embeddings=tied, vision=Qwen25Vision.parse(raw))
