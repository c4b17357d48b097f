"""Which experts each token has chosen, for a trainer that replays them.

The choices flow through the stages beside the hidden states, and the last stage keeps them in pages like a
layer's keys. So wherever a prefix is cached or sent, they are too.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels.attention.rows import Rows, locate_tokens
from podline.runner.batching.batch import PaddedStep, SampleBatch
from podline.runner.batching.plan import PromptExperts
from podline.runner.config import StageConfig
from podline.runner.kv.cache import KVCache, Place
from podline.runner.programs import Programs
from podline.runner.sharding import fetch

_PROMPT_TOKENS = 1024  # that are read at once


def side_by_side(by_layer: Sequence[jax.Array | None], tokens: int, config: StageConfig) -> jax.Array:
    """[tokens, layers x choices]. As in vLLM, a layer without experts has zeros."""
    width, dtype = config.expert_choices
    parts = (jnp.zeros((tokens, 0), dtype) if each is None else each.astype(dtype) for each in by_layer)
    return jnp.hstack([jnp.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])


def store_choices(choices: Any, pool: Any, rows: Rows) -> jax.Array:
    (row, position), page_size = locate_tokens(rows, len(choices)), pool.shape[2]
    page = jnp.where(row < rows.count, rows.page_tables[rows.slots[row], position // page_size], len(pool))
    return pool.at[page, 0, position % page_size].set(choices, mode="drop")


class _Piece(NamedTuple):
    slot: int = -1
    first: int = 0
    tokens: int = 0


class PendingExperts(NamedTuple):
    of_windows: jax.Array
    of_prompts: list[tuple[tuple[_Piece, ...], jax.Array]]  # with a piece for each rank

    def wait(self) -> tuple[dict[int, np.ndarray], tuple[PromptExperts, ...]]:
        """Those of the sampled rows by rank, and those of the prompts that have ended."""
        prompts = tuple(
            PromptExperts(pieces[rank].slot, choices[: pieces[rank].tokens])
            for pieces, pending in self.of_prompts
            for rank, choices in fetch(pending).items()
            if pieces[rank].tokens
        )
        return fetch(self.of_windows), prompts


class ExpertReader:
    def __init__(self, config: StageConfig, place: Place, programs: Programs) -> None:
        self._config, self.place = config, place
        self._run_windows = programs.define(self._experts_of_windows)
        self._run_prompts = programs.define(self._experts_of_prompts)

    def read(
        self, pages: KVCache, tables: jax.Array, step: PaddedStep, windows: Any
    ) -> PendingExperts | None:
        padding, bucket, _, batch, _ = step
        if not (batch and (padding.has_experts or bucket.rehearsal)):
            return None
        pool, slots = pages[self.place.entry], self._config.limits.slots
        by_rank = [
            [
                _Piece(slot, first, min(wanted.stop - first, _PROMPT_TOKENS))
                for slot, wanted in prompts
                for first in wanted[::_PROMPT_TOKENS]
            ]
            or [_Piece()] * bucket.rehearsal
            for prompts in padding.experts_of_ending_prompts()
        ]
        of_prompts = []
        for pieces in zip_longest(*by_rank, fillvalue=_Piece()):
            starts = np.array([(each.slot % slots, each.first) for each in pieces], np.int32)
            of_prompts.append((pieces, self._run_prompts(0, pool, tables, starts)))
        return PendingExperts(
            self._run_windows(bucket.sampled_rows, pool, tables, windows, batch), of_prompts
        )

    def _experts_of_windows(
        self, pool: Any, tables: jax.Array, windows: Any, batch: SampleBatch
    ) -> jax.Array:
        """A sampled token comes with the choices of the one before it."""
        return self._look_up(pool, tables, batch.slots[:, None], windows.chosen_positions(batch.rows) - 1)

    def _experts_of_prompts(self, pool: Any, tables: jax.Array, starts: jax.Array) -> jax.Array:
        return self._look_up(pool, tables, starts[0, 0], starts[0, 1] + jnp.arange(_PROMPT_TOKENS))

    def _look_up(self, pool: Any, tables: jax.Array, slots: jax.Array, positions: jax.Array) -> jax.Array:
        page, offset = jnp.divmod(positions, pool.shape[2])
        found = pool[tables.at[slots, self.place.group, page].get(mode="clip"), 0, offset]
        return found.reshape(*positions.shape, self._config.model.layers, -1)
