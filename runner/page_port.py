"""Copies pages out of a stage's pool and into it, in the parts in which they travel between replicas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from podline.runner.config import PageCuts, StageConfig
from podline.runner.kv_cache import KVCache, PageLayout
from podline.runner.programs import Programs
from podline.runner.sharding import BY_RANK_AND_SHARD, describe

# By first layer, and by first KV head within a device: [layers, pages, heads, page_size, 2 * head_dim].
Parts = dict[tuple[int, int], Any]
_PARTS_SHARDING = P(None, *BY_RANK_AND_SHARD)


class PagePort:
    def __init__(self, config: StageConfig, cuts: PageCuts, programs: Programs) -> None:
        self._config = config
        self._mesh = programs.mesh
        self._layout = PageLayout.of(config)
        self._segments = cuts.within(config.cache_layers)
        self._heads = cuts.heads
        self._run_gather = programs.define(self._gather_pages, _PARTS_SHARDING)
        self._run_scatter = programs.define(self._scatter_pages, BY_RANK_AND_SHARD, donate=(0,))

    def describe(self, count: int) -> Parts:
        layout = self._layout
        return {
            (layers.start, head): describe(
                self._mesh,
                (len(layers), count, self._heads, *layout.shape[1:]),
                layout.dtype,
                _PARTS_SHARDING,
            )
            for layers in self._segments
            for head in range(0, layout.kv_heads, self._heads)
        }

    def gather(self, pages: KVCache, page_ids: list[int]) -> Parts:
        """Every rank copies the pages with these ids. Only one rank's are of use."""
        return self._run_gather(len(page_ids), pages, np.tile(np.array(page_ids, np.int32), self._config.dp))

    def scatter(self, pages: KVCache, rank: int, page_ids: list[int], parts: Parts) -> KVCache:
        """The other ranks write to their null page."""
        ids = np.zeros((self._config.dp, len(page_ids)), np.int32)
        ids[rank] = page_ids
        return self._run_scatter(len(page_ids), pages, ids.ravel(), parts)

    def _gather_pages(self, pages: KVCache, ids: jax.Array) -> Parts:
        first = self._config.layers.start
        return {
            (layers.start, head): jnp.stack(
                [pages[layer - first][ids, head : head + self._heads] for layer in layers]
            )
            for layers in self._segments
            for head in range(0, self._layout.kv_heads, self._heads)
        }

    def _scatter_pages(self, pages: KVCache, ids: jax.Array, parts: Parts) -> KVCache:
        def write_page(index: jax.Array, pages: KVCache) -> KVCache:
            written = list(pages)
            for (start, head), part in parts.items():
                for offset in range(len(part)):
                    layer = start - self._config.layers.start + offset
                    page = lax.dynamic_slice_in_dim(part[offset], index, 1)
                    written[layer] = lax.dynamic_update_slice(written[layer], page, (ids[index], head, 0, 0))
            return written

        return lax.fori_loop(0, len(ids), write_page, pages)
