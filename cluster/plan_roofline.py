"""The speed that a stage can't exceed, from its arithmetic and memory traffic and the chip's peaks."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp

from podline.cluster.tpu import Generation
from podline.runner.config import StageConfig

CONTEXT_TOKENS = 1024


@dataclass(frozen=True)
class Roofline:
    """Upper bounds over all ranks. Collectives, transfers, sampling and the host cost nothing here."""

    context_tokens: int
    prefill_tokens_per_second: float
    decode_requests: int
    decode_tokens_per_second: float
    decode_step_seconds: float

    @classmethod
    def of(cls, config: StageConfig, generation: Generation, kv_tokens: int) -> Self:
        """`kv_tokens` is what one rank's pool holds."""
        limits = config.limits
        context = min(CONTEXT_TOKENS, limits.max_model_len)
        tokens, rows = limits.step_tokens, min(limits.slots, kv_tokens // context)
        # On average, a prompt's token attends to half of the prompt.
        prefill = _step_seconds(config, generation, tokens, tokens / context, context / 2, cached=tokens)
        decode = _step_seconds(config, generation, rows, rows, context, cached=rows * context)
        return cls(context, config.dp * tokens / prefill, config.dp * rows, config.dp * rows / decode, decode)


def _step_seconds(
    config: StageConfig, generation: Generation, tokens: int, sampled: float, attended: float, cached: int
) -> float:
    """One device's share of a step, at whichever of its two peaks takes longer."""
    model, layers = config.model, len(config.layers)
    trunk, head = layers * model.layer_parameters, model.head_parameters if config.is_last else 0
    attention = 2 * layers * attended * model.heads * model.head_dim
    flops = 2 * (tokens * (trunk + attention) + sampled * head) / config.tp
    kv = cached * layers * config.kv_heads_per_device * 2 * model.head_dim
    traffic = ((trunk + head) / config.tp + kv) * jnp.dtype(config.dtype).itemsize
    return max(flops / generation.flops_per_second, traffic / generation.bytes_per_second)
