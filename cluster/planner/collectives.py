"""The collectives of a stage's step, as the runner's programs have them, and what the links make of one."""

import math
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import jax.numpy as jnp

from podline.cluster.tpu.slices import Generation
from podline.runner.config import StageConfig
from podline.runner.models.config import BlockConfig
from podline.runner.models.mixer_config import AttentionConfig

_CHIPLET_LINKS = 6  # The two devices of a 7x chip are joined by as much as this many links between chips.


class Kind(StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"


class Collective(NamedTuple):
    kind: Kind
    devices: int
    size: float  # in bytes, of the larger of one device's operand and result

    @property
    def passes(self) -> int:
        return 2 if self.kind == Kind.ALL_REDUCE else 1

    @property
    def sent(self) -> float:
        """By each device."""
        return self.passes * self.size * (self.devices - 1) / self.devices

    def on_links(self, generation: Generation) -> tuple[float, int]:
        """The seconds that it takes at the links' peak, and the hops that it waits for.

        Its chips are taken to be a block that is as near to a square or a cube as they allow.
        """
        chips, rate = self.devices // generation.devices_per_chip, generation.link_bytes_per_second
        if chips <= 1:
            return self.sent / (_CHIPLET_LINKS * rate), self.passes * (self.devices > 1)
        doublings, ways = (chips - 1).bit_length(), 2 if chips >= generation.torus_chips else 1
        sides = [
            2 ** len(range(axis, doublings, generation.axes))
            for axis in range(min(doublings, generation.axes))
        ]
        share = 1 / len(sides)
        if self.kind == Kind.ALL_TO_ALL:  # A quarter of all bytes cross the narrowest cut in each direction.
            share = generation.devices_per_chip * max(share, sides[0] / 4)
        hops = math.ceil(sum(side - 1 for side in sides) / ways)
        return self.sent * share / (ways * rate), self.passes * (1 + hops)


class Collectives:
    """Of a step with this many tokens in each rank. Those of a few numbers for each token have size 0."""

    def __init__(self, config: StageConfig, tokens: float) -> None:
        self._config, self._is_split = config, config.splits_tokens(math.ceil(tokens))
        self._tokens, self._column = tokens, tokens * jnp.dtype(config.dtype).itemsize
        self._hidden = self._column * config.model.hidden_size

    def in_block(self, block: BlockConfig) -> Iterator[Collective]:
        config, attention, experts = self._config, block.attention, block.mlp.experts
        width = config.model.hidden_size
        if (
            isinstance(attention, AttentionConfig)
            and attention.compresses_input
            and (latent := attention.latent)
        ):
            width = (latent.query_rank or 0) + latent.kv_rank + latent.rope_dim
            if index := attention.indexer:  # A key, and each head's share in float32.
                width += index.head_dim + index.heads * 4 // jnp.dtype(config.dtype).itemsize
        if attention.cache_specs:
            yield from self._around_shards(width)
        if isinstance(attention, AttentionConfig) and attention.indexer:
            yield Collective(Kind.ALL_GATHER, config.tp, 4 * self._tokens * attention.indexer.picks)
        are_sent = bool(experts and config.expert_parallel and experts.are_sent_tokens(config.tp, config.dp))
        width = block.mlp.width(config.model.hidden_size)
        routed = self._column * width
        if experts and (experts.apart or experts.latent or (are_sent and experts.shared_size)):
            yield from self._around_shards(config.model.hidden_size)
        if experts and experts.latent:
            turn = Collective(Kind.ALL_TO_ALL, config.tp, routed / config.tp)
            yield from (turn, turn) if self._is_split else (Collective(Kind.ALL_GATHER, config.tp, routed),)
        if block.mlp.size and not are_sent:
            yield from self._around_shards(width, routed)
        if experts and are_sent:
            own = routed / (config.tp if self._is_split else 1) * experts.chosen
            yield Collective(Kind.ALL_GATHER, config.tp * config.dp, 0)
            yield from 2 * [Collective(Kind.ALL_TO_ALL, config.tp * config.dp, own)]
        elif experts and config.expert_parallel:
            for kind in Kind.ALL_GATHER, Kind.REDUCE_SCATTER:
                yield Collective(kind, config.dp, config.dp * routed)

    def at_ends(self, sampled_rows: float) -> Iterator[Collective]:
        """Where hidden states enter and leave the blocks, and for a greedy choice of tokens."""
        config, tp = self._config, self._config.tp
        turn = Collective(Kind.ALL_TO_ALL, tp, self._hidden / tp)
        if config.is_first:
            yield self._sum()
        else:
            yield turn if self._is_split else Collective(Kind.ALL_GATHER, tp, self._hidden)
        if self._is_split:
            yield turn
        if config.is_last:
            row = config.window * config.model.hidden_size * jnp.dtype(config.dtype).itemsize
            yield from (Collective(Kind.ALL_GATHER, tp, size) for size in (sampled_rows * row, 0))
            yield Collective(Kind.ALL_REDUCE, tp, 0)

    def _around_shards(self, width: int, summed: float | None = None) -> Iterator[Collective]:
        if self._is_split:
            yield Collective(Kind.ALL_GATHER, self._config.tp, self._column * width)
        yield self._sum(summed)

    def _sum(self, size: float | None = None) -> Collective:
        kind = Kind.REDUCE_SCATTER if self._is_split else Kind.ALL_REDUCE
        return Collective(kind, self._config.tp, size or self._hidden)
