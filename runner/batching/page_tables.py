"""Every slot's page ids. They stay on the devices, and a step uploads only those that it adds."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podline.runner.batching.plan import NewPages
from podline.runner.config import StageConfig
from podline.runner.programs import Programs
from podline.runner.sharding import describe

_CHUNK = 256  # entries that are written at once, for each rank


class PageTables:
    def __init__(self, config: StageConfig, programs: Programs) -> None:
        self._slots, self._ranks = config.limits.slots, config.dp
        shape = self._slots, len(config.cache_groups.reaches), config.limits.pages_per_slot
        self.ids: Any = programs.zeros(describe(programs.mesh, shape, jnp.int32))
        self._run_write = programs.define(_write_pages, donate=(0,))

    def add(self, new_pages: Sequence[NewPages], rehearsal: bool) -> None:
        """A released slot needs no clearing: nothing reads an entry before it is written again."""
        entries: list[list[tuple[int, int, int, int]]] = [[] for _ in range(self._ranks)]
        for slot, group, first, ids in new_pages:
            rank, own = divmod(slot, self._slots)
            entries[rank] += [(own, group, place, page) for place, page in enumerate(ids, first)]
        for start in range(0, max(rehearsal, *map(len, entries)), _CHUNK):
            chunk = np.full((self._ranks, _CHUNK, 4), self._slots, np.int32)
            for lines, added in zip(chunk, entries, strict=True):
                if part := added[start : start + _CHUNK]:
                    lines[: len(part)] = part
            self.ids = self._run_write(0, self.ids, chunk.reshape(-1, 4))


def _write_pages(ids: jax.Array, entries: jax.Array) -> jax.Array:
    """Padding has a slot that is out of range, and room for drafts can reach past the longest sequence."""
    slots, groups, places, pages = entries.T
    return ids.at[slots, groups, places].set(pages, mode="drop")
