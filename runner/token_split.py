"""Which tokens' hidden states a shard holds between the matmuls, where norms and residuals are worked out.

A sum over shards is a reduce-scatter and then an all-gather. Holding the hidden states as they are between
the two sends no more bytes, and divides the work on them among the shards.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.invariance import reduce_scatter
from podline.runner.sharding import MODEL, join_shards, own_shard, sum_shards


@jax.tree_util.register_static
@dataclass(frozen=True)
class TokenSplit:
    """Each shard holds one run of a step's `tokens`. The default is no split: each holds them all."""

    tokens: int = 0

    def __bool__(self) -> bool:
        return self.tokens > 0

    @property
    def run(self) -> int:
        """The last shards' runs may end in padding."""
        return -(-self.tokens // lax.axis_size(MODEL))

    @property
    def first(self) -> jax.Array:
        return lax.axis_index(MODEL) * self.run

    def own(self, whole: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(self._padded(whole), self.first, self.run) if self else whole

    def gather(self, own: Any) -> Any:
        """Takes a tree of arrays."""
        if not self:
            return own
        return jax.tree.map(lambda whole: whole[: self.tokens], lax.all_gather(own, MODEL, tiled=True))

    def sum(self, partial: jax.Array) -> jax.Array:
        """From each shard's part of all tokens to the sums for those that this one holds."""
        return reduce_scatter(self._padded(partial), MODEL) if self else sum_shards(partial)

    def to_columns(self, own: jax.Array) -> jax.Array:
        """Between stages, and for the sampler, a shard has some columns of every token."""
        return lax.all_to_all(own, MODEL, 1, 0, tiled=True)[: self.tokens] if self else own_shard(own)

    def from_columns(self, columns: jax.Array) -> jax.Array:
        return (
            lax.all_to_all(self._padded(columns), MODEL, 0, 1, tiled=True) if self else join_shards(columns)
        )

    def _padded(self, whole: jax.Array) -> jax.Array:
        return jnp.pad(whole, [(0, -len(whole) % lax.axis_size(MODEL))] + [(0, 0)] * (whole.ndim - 1))


WHOLE = TokenSplit()
