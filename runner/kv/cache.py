"""The shape, sharding and size of a stage's KV pages."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax

from podline.kernels.attention import describe_page
from podline.kernels.attention.latent import describe_latent_page
from podline.kernels.attention.pages import Pages, PageShape
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.runner.config import StageConfig
from podline.runner.models.config import KVShape
from podline.runner.sharding import BY_RANK_AND_SHARD, AnyMesh, describe

# Layers of different cache groups share an entry. Each rank numbers its own pages from 0.
KVCache = list[Pages]


class Place(NamedTuple):
    """A layer has the `part`-th of `parts` equal runs of its entry's heads."""

    entry: int  # of the KVCache
    group: int
    part: int = 0
    parts: int = 1

    def cut(self, pages: Pages, rows: Rows) -> tuple[Pages, Rows]:
        """With each part of a page as a page of its own, which moves no memory."""
        if self.parts == 1:
            return pages, rows
        pages = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * self.parts, -1, *leaf.shape[2:]), pages)
        return pages, rows._replace(page_tables=rows.page_tables * self.parts + self.part)

    def join(self, pages: Pages) -> Pages:
        return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // self.parts, -1, *leaf.shape[2:]), pages)


@dataclass(frozen=True)
class PageLayout:
    """One page, as one device holds it."""

    entries: tuple[PageShape, ...]
    places: dict[int, Place]  # by layer

    @classmethod
    def of(cls, config: StageConfig, backend: Backend) -> Self:
        """The layers with the most heads come first, and the others fill the entries that those have made."""
        cached = {
            layer: each for layer, each in config.cache_groups.layers.items() if layer in config.cache_layers
        }
        shapes = {layer: each.stored_shape(config.tp) for layer, each in cached.items()}
        entries: list[KVShape] = []
        taken: dict[tuple[int, int], int] = {}  # heads, by entry and group
        places: dict[int, Place] = {}

        def find_room(layer: int, group: int, shape: KVShape) -> Place:
            for entry, held in enumerate(entries):
                parts, part = held.heads // shape.heads, -(-taken.get((entry, group), 0) // shape.heads)
                is_draft = layer == config.model.layers  # The drafter takes its entry whole.
                if (
                    held == shape._replace(heads=parts * shape.heads)
                    and part < parts
                    and not (is_draft and parts > 1)
                ):
                    return Place(entry, group, part, parts)
            entries.append(shape)
            return Place(len(entries) - 1, group)

        for layer in sorted(cached, key=lambda layer: -shapes[layer].heads):
            place = places[layer] = find_room(layer, cached[layer].group, shapes[layer])
            taken[place.entry, place.group] = (place.part + 1) * shapes[layer].heads
        for layer in set(config.cache_layers) - cached.keys():
            places[layer] = places[config.model.blocks[layer].attention.kv_source or 0]
        return cls(tuple(describe_stored_page(config, shape, backend) for shape in entries), places)

    @property
    def bytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.entries))

    def describe(self, mesh: AnyMesh, pages: int) -> KVCache:
        return jax.tree.map(
            lambda leaf: describe(mesh, (pages, *leaf.shape), leaf.dtype, BY_RANK_AND_SHARD),
            list(self.entries),
        )


def describe_stored_page(config: StageConfig, shape: KVShape, backend: Backend) -> PageShape:
    size, dtype = config.limits.page_size, config.kv_dtype or config.dtype
    if shape.rope_width:
        return describe_latent_page(size, shape.width, shape.rope_width, dtype, backend)
    return describe_page(shape.heads, size, shape.width, dtype, backend)
