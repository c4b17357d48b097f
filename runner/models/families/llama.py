"""Llama, and the many models that use its architecture."""

from dataclasses import replace

from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp, text_part
from podline.runner.vision.config import Idefics3Vision


def llama(raw: Json) -> ModelConfig:
    block = BlockConfig(attention(raw, raw["attention_bias"]), mlp(raw, bias=raw["mlp_bias"]))
    return decoder(raw, (block for _ in layers(raw)))


def idefics3(raw: Json) -> ModelConfig:
    """Idefics3 and SmolVLM: a Llama decoder behind a SigLIP encoder."""
    text = text_part(raw, "llama")
    tied = raw["tie_word_embeddings"]  # transformers doesn't heed the text part's own setting.
    return replace(
        llama(text), prefix="model.text_model", tied_embeddings=tied, vision=Idefics3Vision.parse(raw)
    )
