"""Copies pages out of a stage's pool and into it, in the parts in which they travel."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from podline.runner.config import LayerRun, StageConfig
from podline.runner.kv.cache import KVCache, PageLayout
from podline.runner.kv.spec import Reach, heads_on
from podline.runner.programs import Programs
from podline.runner.sharding import BY_RANK_AND_SHARD, describe

# By a layer run's first layer, and by first KV head within a device. Leaves are [layers, pages, heads, ...].
Parts = dict[tuple[int, int], Any]
PageIds = Sequence[Sequence[int]]  # equally many for each cache group
_PARTS_SHARDING = P(None, *BY_RANK_AND_SHARD)


class _Heads(NamedTuple):
    """Where one layer's share of a part is stored."""

    entry: int
    group: int
    first: int
    count: int  # type: ignore[assignment]


class PagePort:
    """For the layer runs of one reach, since those send the same stretch of a prompt."""

    def __init__(
        self, config: StageConfig, layout: PageLayout, layer_runs: Sequence[LayerRun], programs: Programs
    ) -> None:
        self._config = config
        self._mesh = programs.mesh
        self._layout = layout
        self._layer_runs = layer_runs
        window, recurrent, rate = layer_runs[0].reach
        kind = "states" if recurrent else f"pages_of_window_{window}" if window else "pages"
        kind += f"_at_rate_{rate}" * (rate > 1)
        define = programs.define
        self._run_gather = define(self._gather_pages, _PARTS_SHARDING, name=f"gather_{kind}")
        self._run_scatter = define(self._scatter_pages, BY_RANK_AND_SHARD, (0,), f"scatter_{kind}")

    @classmethod
    def by_reach(cls, config: StageConfig, layout: PageLayout, programs: Programs) -> dict[Reach, "PagePort"]:
        own = [run for run in config.layer_runs if run.layers[0] in config.cache_layers]
        return {
            reach: cls(config, layout, [run for run in own if run.reach == reach], programs)
            for reach in dict.fromkeys(run.reach for run in own)
        }

    def describe(self, count: int) -> Parts:
        def part(places: list[_Heads], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (len(places), count, places[0].count, *leaf.shape[1:])
            return describe(self._mesh, shape, leaf.dtype, _PARTS_SHARDING)

        return {
            key: jax.tree.map(partial(part, places), self._layout.entries[places[0].entry])
            for key, places in self._parts()
        }

    def gather(self, pages: KVCache, page_ids: PageIds) -> Parts:
        """Every rank copies the pages with these ids. Only one rank's are of use."""
        return self.gather_by_rank(pages, [page_ids] * self._config.dp)

    def gather_by_rank(self, pages: KVCache, page_ids: Sequence[PageIds]) -> Parts:
        ids = np.concatenate(np.array(page_ids, np.int32))
        return self._run_gather(ids.shape[1], pages, ids)

    def scatter(self, pages: KVCache, rank: int, page_ids: PageIds, parts: Parts) -> KVCache:
        """The other ranks write to their null page."""
        ids = np.zeros((self._config.dp, *np.shape(page_ids)), np.int32)
        ids[rank] = page_ids
        return self._run_scatter(ids.shape[2], pages, np.concatenate(ids), parts)

    def _parts(self) -> Iterator[tuple[tuple[int, int], list[_Heads]]]:
        for run in self._layer_runs:
            places = [self._layout.places[layer] for layer in run.layers]
            folds = self._config.cache_groups.layers[run.layers[0]].folds
            held, count = len(heads_on(0, self._config.tp, run.all_heads)), run.heads * folds
            for head in range(0, held, run.heads):
                shares = [_Heads(p.entry, p.group, (p.part * held + head) * folds, count) for p in places]
                yield (run.layers[0], head), shares

    def _gather_pages(self, pages: KVCache, ids: jax.Array) -> Parts:
        def part(places: list[_Heads]) -> Any:
            def stack(*leaves: jax.Array) -> jax.Array:
                pairs = zip(leaves, places, strict=True)
                return jnp.stack([leaf[ids[p.group], p.first : p.first + p.count] for leaf, p in pairs])

            return jax.tree.map(stack, *(pages[place.entry] for place in places))

        return {key: part(places) for key, places in self._parts()}

    def _scatter_pages(self, pages: KVCache, ids: jax.Array, parts: Parts) -> KVCache:
        def write_page(index: jax.Array, pages: KVCache) -> KVCache:
            def write(offset: int, corner: tuple[Any, int], pool: jax.Array, part: jax.Array) -> jax.Array:
                page = lax.dynamic_slice_in_dim(part[offset], index, 1)
                return lax.dynamic_update_slice(pool, page, (*corner, *[0] * (pool.ndim - 2)))

            written = list(pages)
            for key, places in self._parts():
                for offset, (entry, group, first, _) in enumerate(places):
                    write_leaf = partial(write, offset, (ids[group, index], first))
                    written[entry] = jax.tree.map(write_leaf, written[entry], parts[key])
            return written

        return lax.fori_loop(0, ids.shape[1], write_page, pages)
