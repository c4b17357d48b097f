"""The shape, sharding and size of a stage's KV pages."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from podline.runner.config import StageConfig
from podline.runner.sharding import BY_RANK_AND_SHARD, describe

# One array for each layer. Each rank numbers its own pages from 0.
KVCache = list[jax.Array]


@dataclass(frozen=True)
class PageLayout:
    """One page, as one device holds it."""

    layers: int
    kv_heads: int
    page_size: int
    head_dim: int
    dtype: str

    @classmethod
    def of(cls, config: StageConfig) -> Self:
        heads, size = config.kv_heads_per_device, config.limits.page_size
        return cls(len(config.cache_layers), heads, size, config.model.head_dim, config.dtype)

    @property
    def shape(self) -> tuple[int, int, int]:
        # Keys and values share the last axis: at a width of 64, a TPU would copy the pool on every call.
        return self.kv_heads, self.page_size, 2 * self.head_dim

    @property
    def bytes(self) -> int:
        numbers = self.layers * self.kv_heads * self.page_size * 2 * self.head_dim
        return numbers * jnp.dtype(self.dtype).itemsize

    def describe(self, mesh: Mesh, pages: int) -> list[jax.ShapeDtypeStruct]:
        return [describe(mesh, (pages, *self.shape), self.dtype, BY_RANK_AND_SHARD)] * self.layers
