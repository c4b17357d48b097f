"""The values that pass between stages. Shapes in the comments are one rank's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from podline.runner.config import StageConfig
from podline.runner.sharding import BY_RANK, BY_RANK_AND_SHARD, AnyMesh, describe, platform_of


class Extents(NamedTuple):
    """Where each row's tokens really are, which only the device knows while drafts are in flight."""

    counts: jax.Array  # [rows], with drafts
    lengths: jax.Array  # of the sequence, up to the row's last token
    drafts: jax.Array
    accepted: jax.Array  # drafts of the row's last step, which its recurrent states have yet to take in

    @property
    def bounds(self) -> jax.Array:
        return jnp.pad(jnp.cumsum(self.counts), (1, 0))

    def locate(self, tokens: int) -> tuple[jax.Array, jax.Array]:
        """The row of each token, and its offset in that row. Padding falls to the last row."""
        index, bounds = jnp.arange(tokens), self.bounds
        rows = jnp.sum(index[:, None] >= bounds[1:-1], axis=1)
        return rows, index - bounds[rows]

    def tokens_ahead(self, tokens: int) -> jax.Array:
        """How many tokens of its row follow each."""
        rows, offsets = self.locate(tokens)
        return jnp.maximum(self.counts[rows] - 1 - offsets, 0)

    def positions(self, tokens: int) -> jax.Array:
        rows, offsets = self.locate(tokens)
        return (self.lengths - self.counts)[rows] + offsets


class JaxIntermediateTensors(NamedTuple):
    """Flows forward. Each device sends only its own columns of the hidden states."""

    hidden: Any  # [tokens, hidden_size], with several residual streams side by side
    packed_extents: Any  # [rows, 4], as one array because each array is a transfer of its own
    aux: Any = ()  # for Eagle3: the hidden states before some of the layers so far
    block_inputs: Any = None  # [tokens, sum of `StageConfig.block_input_sizes`], if there are any
    picks: Any = None  # [tokens, picks], if the next layer reads the positions that an earlier one picked
    experts: Any = None  # [tokens, choices in the layers so far], if they are returned

    @property
    def extents(self) -> Extents:
        return Extents(*self.packed_extents.T)


TENSORS_SHARDING = JaxIntermediateTensors(*[BY_RANK_AND_SHARD] * 6)._replace(
    packed_extents=BY_RANK, experts=BY_RANK
)


class Frontier(NamedTuple):
    """Flows from the last stage to the first: where every slot stands after a step."""

    table: Any  # [slots, 2 + window]

    @property
    def positions(self) -> jax.Array:
        return self.table[:, 0]

    @property
    def accepted(self) -> jax.Array:
        """How many drafts the step accepted."""
        return self.table[:, 1]

    @property
    def tokens(self) -> jax.Array:
        """The token at that position, and the drafts after it, which are -1 where there is none."""
        return self.table[:, 2:]


def activation_dtype(config: StageConfig, mesh: AnyMesh) -> jnp.dtype:
    """A CPU has no fast 16-bit arithmetic, so there only weights and pages are narrow."""
    return jnp.dtype("float32" if platform_of(mesh) == "cpu" else config.dtype)


def describe_tensors(config: StageConfig, mesh: AnyMesh, tokens: int, layer: int) -> JaxIntermediateTensors:
    """As they flow into `layer`."""

    def columns(width: int, dtype: Any = None) -> jax.ShapeDtypeStruct | None:
        shape, dtype = (tokens, -(-width // config.tp)), dtype or activation_dtype(config, mesh)
        return describe(mesh, shape, dtype, BY_RANK_AND_SHARD) if width else None

    hidden, inputs = columns(config.model.hidden_size), sum(config.block_input_sizes(layer))
    extents = describe(mesh, (config.limits.slots, len(Extents._fields)), jnp.int32)
    aux = tuple(hidden for aux in config.aux_layers if aux < layer)
    picks = columns(config.model.picks_into(layer), jnp.int32)
    streams = columns(config.model.streams_into(layer) * config.model.hidden_size)
    experts = None
    if config.returns_experts and layer < config.model.layers:
        choices, dtype = config.expert_choices
        experts = describe(mesh, (tokens, layer * choices), dtype)
    return JaxIntermediateTensors(streams, extents, aux, columns(inputs), picks, experts)


def describe_frontier(config: StageConfig, mesh: AnyMesh) -> Frontier:
    return Frontier(describe(mesh, (config.limits.slots, 2 + config.window), jnp.int32))
