"""The speed that a stage can't exceed, from its arithmetic and memory traffic and the chip's peaks."""

from dataclasses import dataclass
from typing import Protocol, Self

import jax.numpy as jnp

from podline.cluster.tpu.slices import Generation
from podline.runner.config import StageConfig
from podline.runner.kv.spec import heads_on, numbers_on_device
from podline.runner.models.config import AttentionConfig, DeltaNetConfig

CONTEXT_TOKENS = 1024


class Peaks(Protocol):
    @property
    def flops_per_second(self) -> float: ...

    @property
    def bytes_per_second(self) -> float: ...


@dataclass(frozen=True)
class Roofline:
    """Upper bounds over all ranks. Collectives, transfers, sampling and the host cost nothing here."""

    context_tokens: int
    prefill_tokens_per_second: float
    decode_requests: int
    decode_tokens_per_second: float
    decode_step_seconds: float

    @classmethod
    def of(cls, config: StageConfig, generation: Generation, kv_tokens: int, sequences: int) -> Self:
        """`kv_tokens` is what one rank's pool holds, and `sequences` the most that it can run."""
        limits = config.limits
        context = min(CONTEXT_TOKENS, limits.max_model_len)
        tokens, rows = limits.step_tokens, min(sequences, kv_tokens // context)
        # On average, a prompt's token attends to half of the prompt.
        prefill = step_seconds(config, generation, tokens, tokens / context, context / 2)
        decode = step_seconds(config, generation, rows, rows, context)
        return cls(context, config.dp * tokens / prefill, config.dp * rows, config.dp * rows / decode, decode)


def step_seconds(config: StageConfig, peaks: Peaks, tokens: int, rows: float, context: float) -> float:
    """One device's share of a step, at whichever of its two peaks takes longer."""
    model = config.model
    head = model.head_parameters if config.is_last else 0
    attention = sum(_past(model.blocks[layer].attention, context, config.tp)[0] for layer in config.layers)
    flops = 2 * (tokens * (model.parameters(config.layers, tokens=1) + attention) + rows * head) / config.tp
    return max(
        flops / peaks.flops_per_second,
        step_bytes(config, tokens, rows, context) / peaks.bytes_per_second,
    )


def step_bytes(config: StageConfig, tokens: int, rows: float, context: float) -> float:
    """The weights and KV that one device has to read for a step."""
    model = config.model
    trunk = config.weight_bytes(config.layers, tokens) / config.tp
    if config.expert_parallel:  # The ranks share the reading of the experts that any of them needs.
        common = config.weight_bytes(config.layers, 0)
        experts = (config.weight_bytes(config.layers, tokens * config.dp) - common) / config.dp
        trunk = (common + experts) / config.tp
    narrow = model.quantization and model.quantization.vocabulary
    head = (
        config.is_last
        * model.head_parameters
        * jnp.dtype(narrow.dtype if narrow else config.dtype).itemsize
        / config.tp
    )
    itemsize = jnp.dtype(config.kv_dtype or config.dtype).itemsize
    past = sum(
        _past(model.blocks[layer].attention, context, config.tp, itemsize)[1] for layer in config.layers
    )
    return trunk + head + rows * past


def _past(
    layer: AttentionConfig | DeltaNetConfig, context: float, tp: int, itemsize: int = 2
) -> tuple[float, float]:
    """What its past costs a layer: multiply-adds for a token on all shards, and bytes for a row on one."""
    if isinstance(layer, DeltaNetConfig):  # A state is read and written in float32, and meets three vectors.
        numbers = numbers_on_device(layer.cache_spec, tp)
        return 3 * numbers * tp, 2 * 4 * numbers
    pages, indexer = layer.pages, layer.indexer
    attended = min(context, (indexer.picks if indexer else pages.window) or context)
    entry, keys = pages.numbers_per_head - pages.index_width, context * pages.index_width
    return (
        attended * layer.heads * entry + keys * (indexer.heads * tp if indexer else 0),
        (attended * len(heads_on(0, tp, pages.heads)) * entry + keys) * itemsize,
    )
