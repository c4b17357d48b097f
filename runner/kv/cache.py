"""The shape, sharding and size of a stage's KV pages."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax

from podline.kernels.attention import describe_page
from podline.kernels.attention.latent import describe_latent_page
from podline.kernels.attention.pages import Pages, PageShape
from podline.kernels.backend import Backend
from podline.runner.config import StageConfig
from podline.runner.models.config import KVShape
from podline.runner.sharding import BY_RANK_AND_SHARD, AnyMesh, describe

# Layers of different cache groups share an entry. Each rank numbers its own pages from 0.
KVCache = list[Pages]


class Place(NamedTuple):
    entry: int  # of the KVCache
    group: int


@dataclass(frozen=True)
class PageLayout:
    """One page, as one device holds it."""

    entries: tuple[PageShape, ...]
    places: dict[int, Place]  # by layer

    @classmethod
    def of(cls, config: StageConfig, backend: Backend) -> Self:
        entries: dict[tuple[KVShape, int], int] = {}
        taken: Counter[tuple[int, KVShape]] = Counter()
        places: dict[int, Place] = {}
        for layer in config.cache_layers:
            if (cached := config.cache_groups.layers.get(layer)) is None:
                places[layer] = places[config.model.blocks[layer].attention.kv_source or 0]
                continue
            places[layer] = Place(
                entries.setdefault((cached.shape, taken[cached]), len(entries)), cached.group
            )
            taken[cached] += 1
        return cls(tuple(describe_layer_page(config, shape, backend) for shape, _ in entries), places)

    @property
    def bytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.entries))

    def describe(self, mesh: AnyMesh, pages: int) -> KVCache:
        return jax.tree.map(
            lambda leaf: describe(mesh, (pages, *leaf.shape), leaf.dtype, BY_RANK_AND_SHARD),
            list(self.entries),
        )


def describe_layer_page(config: StageConfig, shape: KVShape, backend: Backend) -> PageShape:
    size, dtype = config.limits.page_size, config.kv_dtype or config.dtype
    if shape.rope_width:
        return describe_latent_page(size, shape.width, shape.rope_width, dtype, backend)
    return describe_page(len(shape.heads_of(0, config.tp)), size, shape.width, dtype, backend)
