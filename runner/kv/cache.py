"""The shape, sharding and size of a stage's KV pages and recurrent states."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax

from podline.kernels.attention import describe_page
from podline.kernels.attention.latent import describe_latent_page
from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.recurrent import States, describe_state
from podline.kernels.sparse import IndexedPages, describe_key_page
from podline.runner.config import StageConfig
from podline.runner.kv.spec import Choices, Kept, Reach, Recurrent, Shared
from podline.runner.sharding import BY_RANK_AND_SHARD, AnyMesh, describe

Entry = Pages | IndexedPages | States  # Every leaf is [pages, heads, ...].
# Layers of different cache groups share an entry. Each rank numbers its own pages from 0.
KVCache = list[Entry]


class Place(NamedTuple):
    """A layer has the `part`-th of `parts` equal runs of its entry's heads."""

    entry: int  # of the KVCache
    group: int
    part: int = 0
    parts: int = 1

    def cut(self, pages: Entry, rows: Rows) -> tuple[Entry, Rows]:
        """With each part of a page as a page of its own, which moves no memory."""
        if self.parts == 1:
            return pages, rows
        pages = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * self.parts, -1, *leaf.shape[2:]), pages)
        return pages, rows._replace(page_tables=rows.page_tables * self.parts + self.part)

    def join(self, pages: Entry) -> Entry:
        return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // self.parts, -1, *leaf.shape[2:]), pages)


@dataclass(frozen=True)
class PageLayout:
    """One page of each kind, as one device holds them."""

    config: StageConfig

    entries: tuple[Any, ...]  # each an `Entry` without its axis of pages
    kinds: tuple[Reach, ...]  # of each entry
    places: dict[int, Place]  # by the layers of `CacheGroups`

    @classmethod
    def of(cls, config: StageConfig, backend: Backend) -> Self:
        """The layers with the most heads come first, and the others fill the entries that those have made."""
        cached = {
            layer: each for layer, each in config.cache_groups.layers.items() if layer in config.cache_layers
        }
        shapes = {layer: each.on_device(config.tp) for layer, each in cached.items()}
        specs = config.model.cache_specs
        entries: list[Kept] = []
        taken: dict[tuple[int, int], int] = {}  # heads, by entry and group
        places: dict[int, Place] = {}

        def find_room(layer: int, group: int, shape: Kept) -> Place:
            for entry, held in enumerate(entries):
                parts, part = held.heads // shape.heads, -(-taken.get((entry, group), 0) // shape.heads)
                is_draft = layer >= len(specs)  # The drafter takes its entries whole.
                if (
                    held == replace(shape, heads=parts * shape.heads)
                    and part < parts
                    and not (is_draft and parts > 1)
                ):
                    return Place(entry, group, part, parts)
            entries.append(shape)
            return Place(len(entries) - 1, group)

        for layer in sorted(cached, key=lambda layer: -shapes[layer].heads):
            place = places[layer] = find_room(layer, cached[layer].group, shapes[layer])
            taken[place.entry, place.group] = (place.part + 1) * shapes[layer].heads
        for layer, spec in enumerate(specs):
            if isinstance(spec, Shared) and layer in config.cache_layers:
                places[layer] = places[config.model.first_spec(spec.source)]
        pages = tuple(describe_stored_page(config, shape, backend) for shape in entries)
        return cls(config, pages, tuple(shape.reach.kind for shape in entries), places)

    def places_of(self, layer: int) -> list[Place]:
        """Of one of the model's layers: one for each of its specs, and no two in one entry."""
        return [self.places[spec] for spec in range(*map(self.config.model.first_spec, (layer, layer + 1)))]

    @property
    def bytes(self) -> int:
        """Of one page of each kind, without a state."""
        return _bytes_of(self.entries) - self.state_bytes

    @property
    def state_bytes(self) -> int:
        return _bytes_of([entry for entry in self.entries if isinstance(entry, States)])

    @property
    def index_bytes(self) -> int:
        """The part of a page that indexers' keys take."""
        return _bytes_of([entry.keys for entry in self.entries if isinstance(entry, IndexedPages)])

    def pool_bytes(self, pages: int) -> int:
        """Of all pools, in a stage that has room for this many pages."""
        return sum(self.config.pool_size(kind, pages) * size for kind, size in self._bytes_by_kind.items())

    def describe(self, mesh: AnyMesh, pages: int) -> KVCache:
        def pool_of(entry: Any, kind: Reach) -> Entry:
            count = self.config.pool_size(kind, pages)
            return jax.tree.map(
                lambda x: describe(mesh, (count, *x.shape), x.dtype, BY_RANK_AND_SHARD), entry
            )

        return list(map(pool_of, self.entries, self.kinds))

    @cached_property
    def _bytes_by_kind(self) -> dict[Reach, int]:
        pairs = list(zip(self.entries, self.kinds, strict=True))
        return {kind: _bytes_of([entry for entry, its in pairs if its == kind]) for kind in set(self.kinds)}


def _bytes_of(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def describe_stored_page(config: StageConfig, spec: Kept, backend: Backend) -> Any:
    if isinstance(spec, Recurrent):
        lines = spec.taps - 1 + config.drafts
        return describe_state(
            spec.heads, spec.values_per_key, spec.key_dim, spec.value_dim, lines, spec.decays
        )
    if isinstance(spec, Choices):
        return jax.ShapeDtypeStruct(
            (1, config.limits.page_size, spec.width // spec.rate), config.expert_choices[1]
        )
    size, dtype = config.limits.page_size // spec.rate, (not spec.exact and config.kv_dtype) or config.dtype
    if spec.has_heads:
        return describe_page(spec.heads, size, spec.width, dtype, backend)
    latents = describe_latent_page(size, spec.width, spec.rope_width, dtype, backend) if spec.width else None
    if not spec.index_width:
        return latents
    return IndexedPages(latents, describe_key_page(size, spec.index_width, dtype, backend))
