"""Llama, and the many models that use its architecture."""

from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp


def llama(raw: Json) -> ModelConfig:
    block = BlockConfig(attention(raw, raw["attention_bias"]), mlp(raw, bias=raw["mlp_bias"]))
    return decoder(raw, (block for _ in layers(raw)))
