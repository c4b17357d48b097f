"""Idefics3 and SmolVLM: a Llama decoder behind a SigLIP encoder."""

from dataclasses import replace

from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families.common import text_part
from podline.runner.models.families.llama import llama
from podline.runner.vision.config import Idefics3Vision


def idefics3(raw: Json) -> ModelConfig:
    text = text_part(raw, "llama")
    tied = raw["tie_word_embeddings"]  # transformers doesn't heed the text part's own setting.
    return replace(
        llama(text), prefix="model.text_model", tied_embeddings=tied, vision=Idefics3Vision.parse(raw)
    )
