"""What one device of a stage multiplies, reads and sends in a step."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from podline.cluster.planner.collectives import Collective, Collectives
from podline.runner.config import StageConfig
from podline.runner.dispatch import HEADROOM
from podline.runner.kv.spec import heads_on, numbers_on_device
from podline.runner.models.config import BlockConfig
from podline.runner.models.mixer_config import (
    AttentionConfig,
    CompressedAttentionConfig,
    MixerConfig,
    NoMixer,
    RecurrentConfig,
)


class Mix(NamedTuple):
    """A rank's work in one step. Its numbers are means, and so needn't be whole."""

    rows: float = 0  # that decode
    context: float = 0  # of each of those
    prompt_tokens: float = 0
    prompt_length: float = 1

    @property
    def tokens(self) -> float:
        return self.rows + self.prompt_tokens

    @property
    def prompts(self) -> float:
        return self.prompt_tokens and max(self.prompt_tokens / self.prompt_length, 1)


class Effort(NamedTuple):
    """Work in which arithmetic and reading overlap."""

    flops: float
    bytes: float


class Counts(NamedTuple):
    matmuls: list[Effort]  # of the blocks
    head: Effort
    attention: list[Effort]
    row_visits: float  # Attention takes each row of each layer on its own.
    collectives: Counter[Collective]

    @property
    def total(self) -> Effort:
        return Effort(*map(sum, zip(*self.matmuls, self.head, *self.attention, strict=True)))


class _Blocks(NamedTuple):
    """Blocks that are alike, and one device's part of each."""

    block: BlockConfig
    number: int
    dense: Effort  # for one token
    expert: Effort  # for one token in one of the experts
    held: int


class StageCounts:
    def __init__(self, config: StageConfig) -> None:
        self.config, blocks = config, config.model.blocks
        numbers = Counter(blocks[layer] for layer in config.layers)
        examples = {blocks[layer]: layer for layer in config.layers}
        self._kinds = [self._describe(examples[block], number) for block, number in numbers.items()]
        self.of = lru_cache(maxsize=8)(self._count)  # A fit asks again and again.

    @property
    def routed_layers(self) -> int:
        return sum(kind.number for kind in self._kinds if kind.held)

    @property
    def block_bytes(self) -> float:
        """The blocks' matrices on one device."""
        return sum(kind.number * (kind.dense.bytes + kind.held * kind.expert.bytes) for kind in self._kinds)

    def _count(self, mix: Mix, tokens: float | None = None, sampled_rows: float | None = None) -> Counts:
        """`tokens` and `sampled_rows` are the bucket's. Without them nothing is padded."""
        config, tokens, rows = self.config, tokens or mix.tokens, mix.rows + mix.prompts
        sampled_rows = rows if sampled_rows is None else sampled_rows
        traffic = Collectives(config, tokens)
        matmuls: list[Effort] = []
        attention: list[Effort] = []
        collectives = Counter(traffic.at_ends(sampled_rows))
        for kind in self._kinds:
            for collective in traffic.in_block(kind.block):
                collectives[collective] += kind.number
            layer, dense = kind.block.attention, Effort(tokens * kind.dense.flops, kind.dense.bytes)
            matmuls += (_times(effort, kind.number) for effort in (dense, self._experts(kind, mix.tokens)))
            matmuls.append(Effort(0, kind.number * self._sorted_bytes(kind, tokens)))
            # On average, a prompt's token attends to half of the prompt.
            decoding, prompt = self._past(layer, mix.context), self._past(layer, mix.prompt_length / 2)
            prompts = Effort(mix.prompt_tokens * prompt.flops, mix.prompts * prompt.bytes)
            attention += _times(decoding, kind.number * mix.rows), _times(prompts, kind.number)
        mixers = sum(kind.number for kind in self._kinds if kind.block.attention.cache_specs)
        return Counts(matmuls, self._head(sampled_rows), attention, rows * mixers, collectives)

    def _describe(self, layer: int, number: int) -> _Blocks:
        config, model, one = self.config, self.config.model, range(layer, layer + 1)
        block, numbers, size = model.blocks[layer], model.parameters(one, 0), config.weight_bytes(one, 0)
        repeated = _repeated(block.attention, model.hidden_size, config.tp)
        dense = _times(Effort(2 * numbers, size), (1 + repeated / numbers) / config.tp)
        if not (experts := block.mlp.experts):
            return _Blocks(block, number, dense, Effort(0, 0), 0)
        expert = Effort(
            2 * block.mlp.expert_parameters(model.hidden_size),
            (config.weight_bytes(one) - size) / experts.count,
        )
        if config.expert_parallel:
            return _Blocks(block, number, dense, expert, experts.count // (config.tp * config.dp))
        return _Blocks(block, number, dense, _times(expert, 1 / config.tp), experts.count)

    def _experts(self, kind: _Blocks, tokens: float) -> Effort:
        """If every expert is as likely as the others. Padding chooses none."""
        if not (experts := kind.block.mlp.experts):
            return Effort(0, 0)
        tokens *= self.config.dp if self.config.expert_parallel else 1
        chance = experts.chosen / experts.count
        return _times(
            Effort(tokens * chance * kind.expert.flops, (1 - (1 - chance) ** tokens) * kind.expert.bytes),
            kind.held,
        )

    def _sorted_bytes(self, kind: _Blocks, tokens: float) -> float:
        """A token has a row for each of its experts, which is written and read on the way there and back."""
        config = self.config
        if not (experts := kind.block.mlp.experts):
            return 0
        rows = tokens * experts.chosen
        if config.expert_parallel:
            rows *= (1 + HEADROOM * experts.are_sent_tokens(config.tp, config.dp)) / config.tp
        return 4 * rows * kind.block.mlp.width(config.model.hidden_size) * jnp.dtype(config.dtype).itemsize

    def _head(self, rows: float) -> Effort:
        config, model = self.config, self.config.model
        narrow = model.quantization and model.quantization.vocabulary
        itemsize = jnp.dtype(narrow.dtype if narrow else config.dtype).itemsize
        return _times(Effort(2 * rows, itemsize), config.is_last * model.head_parameters / config.tp)

    def _past(self, layer: MixerConfig, context: float) -> Effort:
        """What its past costs a layer: arithmetic for a token, and bytes for a row."""
        config = self.config
        if isinstance(layer, NoMixer):
            return Effort(0, 0)
        if isinstance(layer, RecurrentConfig):
            # A state is read and written in float32, and meets three vectors.
            return _times(Effort(2 * 3, 2 * 4), numbers_on_device(layer.cache_spec, config.tp))
        pages, indexer = layer.pages, layer.indexer
        attended, keys = _entries_and_keys(layer, context)
        entry, held = pages.numbers_per_head - pages.index_width, len(heads_on(0, config.tp, pages.heads))
        keys *= held / config.tp if indexer else held  # Each shard picks for its share of the tokens.
        # A latent is the value too.
        products = layer.heads / config.tp * (entry + pages.width * (not pages.has_heads))
        return Effort(
            2 * (attended * products + keys * (indexer.heads if indexer else 1)),
            (attended * held * entry + keys) * config.kv_itemsize,
        )


def _entries_and_keys(layer: AttentionConfig, context: float) -> tuple[float, float]:
    """The entries that a token attends to, and the numbers of the keys by which it picks them."""
    if isinstance(layer, CompressedAttentionConfig):
        compressed = layer.rate and context / layer.rate
        attended = min(context, layer.window or context) + min(compressed, layer.picks or compressed)
        return attended, compressed * (layer.indexer.head_dim if layer.indexer else 0)
    if blocks := layer.block_indexer:
        return min(context, blocks.picks * blocks.block), context * blocks.head_dim
    return min(context, layer.picks or layer.window or context), context * layer.pages.index_width


def _times(effort: Effort, factor: float) -> Effort:
    return Effort(factor * effort.flops, factor * effort.bytes)


def _repeated(attention: MixerConfig, hidden_size: int, tp: int) -> int:
    """The weights that all shards together hold beyond one copy of each."""
    if not isinstance(attention, AttentionConfig):
        return 0
    if isinstance(attention, CompressedAttentionConfig):
        return (tp - 1) * attention.whole_parameters(hidden_size)
    if not (latent := attention.latent):
        copied_heads = max(tp - attention.kv_heads, 0) if attention.kv_source is None else 0
        return 2 * copied_heads * attention.head_dim * hidden_size
    rank, index = latent.query_rank or 0, attention.indexer
    whole = hidden_size * (rank + latent.kv_rank + latent.rope_dim)
    return (tp - 1) * (whole + (index.head_dim * (hidden_size + rank * index.heads) if index else 0))
