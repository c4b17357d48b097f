"""How the Pallas attention kernel brings each run's context from HBM into VMEM."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.pallas_blocks import Runs, aligned_slice

Index = jax.Array | int

# Started one by one, copies would spend most of their time on the loop and on loading their pages' ids.
COPIES_PER_TURN = 8


def stream_memory(pages: Pages, block_tokens: int, abreast: int = 1) -> tuple[list[jax.Array], list[Any]]:
    """A `ContextStream`'s pools, and the scratch memory for its last three fields."""
    entries, scales = unpack(pages)
    kv_heads, width = abreast * entries.shape[1], entries.shape[3]
    pools, buffers = [entries], [pltpu.VMEM((2, kv_heads, block_tokens, width), entries.dtype)]
    if scales is not None:
        pools.append(scales)
        buffers.append(pltpu.VMEM((2, kv_heads, 2, block_tokens), scales.dtype))
    return pools, [buffers, pltpu.SemaphoreType.DMA((2,)), pltpu.SMEM((1,), jnp.int32)]


@dataclass(frozen=True)
class ContextStream:
    """The context of every run in turn, block by block, with the next block always on its way.

    Several runs may go *abreast*. The first then stands for all, and has the most blocks. Their KV heads lie
    one after another.
    """

    runs: Runs
    page_tables: jax.Ref
    pages_per_slot: int
    window: int | None
    pools: list[jax.Ref]  # the entries, and their scales if they have any
    buffers: list[jax.Ref]  # for each pool, two pages of `block_tokens` positions
    semaphores: jax.Ref  # [2]
    next_buffer: jax.Ref  # [1]
    alignment: int = 1  # of a window's first block, so that its spans begin where any other run's would

    @property
    def block_tokens(self) -> int:
        return self.buffers[0].shape[2]

    @property
    def abreast(self) -> int:
        return self.buffers[0].shape[1] // self.pools[0].shape[1]

    def heads_of(self, place: Index) -> pl.Slice:
        """In a buffer, for the run at this place among those abreast."""
        return aligned_slice(place, self.pools[0].shape[1])

    @property
    def copy_tokens(self) -> int:
        """A whole page, unless pages are very large."""
        return math.gcd(self.pools[0].shape[2], self.block_tokens)

    def first_position(self, run: Index, block: Index) -> Index:
        """Blocks start with the copy that holds the start of the run's window."""
        if self.window is None:
            return block * self.block_tokens
        unit = math.lcm(self.copy_tokens, self.alignment)
        return lax.div(self._earliest(run), unit) * unit + block * self.block_tokens

    def _earliest(self, run: Index) -> jax.Array:
        assert self.window
        return jnp.maximum(self.runs.positions[run] - self.window + 1, 0)

    def remaining(self, run: Index, block: Index) -> jax.Array:
        """How many positions the run's context has from this block on."""
        return self.runs.ends[run] - self.first_position(run, block)

    def used(self, run: Index, block: Index) -> jax.Array:
        return jnp.clip(self.remaining(run, block), 0, self.block_tokens)

    def block_count(self, run: jax.Array) -> jax.Array:
        return pl.cdiv(self.remaining(run, 0), self.block_tokens)

    def open(self) -> None:
        self.next_buffer[0] = 0
        self._prefetch(0, 0, 0)

    def take(self, run: jax.Array, block: jax.Array) -> list[jax.Ref]:
        """Wait for a block of each pool. Past the context's end it holds anything. Take blocks in order."""
        buffer = self.next_buffer[0]
        self.next_buffer[0] = 1 - buffer
        is_last = self.remaining(run, block) <= self.block_tokens
        self._prefetch(
            jnp.where(is_last, run + self.abreast, run), jnp.where(is_last, 0, block + 1), 1 - buffer
        )

        # A semaphore counts bytes, whichever copies brought them, so each bit of the count is one wait.
        @self.for_each_place
        def wait(place: Index) -> None:
            count = self._copy_count(run + place, block)
            for bit in range((self.block_tokens // self.copy_tokens).bit_length()):
                pl.when(count & (1 << bit) != 0)(partial(self._wait, buffer, place, self.copy_tokens << bit))

        return [buffers.at[buffer] for buffers in self.buffers]

    def for_each_place(self, action: Callable[[Index], None]) -> None:
        if self.abreast == 1:
            action(0)
        else:
            pl.loop(0, self.abreast)(action)

    def _copy_count(self, run: Index, block: Index) -> jax.Array:
        return pl.cdiv(self.used(run, block), self.copy_tokens)

    def _wait(self, buffer: Index, place: Index, positions: int) -> None:
        for arrived in _pieces(self.buffers, buffer, self.heads_of(place), pl.ds(0, positions)):
            pltpu.make_async_copy(arrived, arrived, self.semaphores.at[buffer]).wait()

    def _prefetch(self, run: Index, block: Index, buffer: Index) -> None:
        @pl.when(run < self.runs.block_bounds[pl.num_programs(0)])
        def start_all() -> None:
            self.for_each_place(lambda place: self._start_copies(run + place, block, buffer, place))

    def _start_copies(self, run: Index, block: Index, buffer: Index, place: Index) -> None:
        size, count = self.copy_tokens, self._copy_count(run, block)
        copies_per_page = self.pools[0].shape[2] // size
        first_copy = lax.div(self.first_position(run, block), size)
        page_table = self.runs.slots[run] * self.pages_per_slot

        def start_copy(index: jax.Array) -> None:
            copy = first_copy + index
            if self.window and self.alignment > size:  # Pages before the window may be another's by now.
                copy = jnp.maximum(copy, lax.div(self._earliest(run), size))
            page = self.page_tables[page_table + lax.div(copy, copies_per_page)]
            part = lax.rem(copy, copies_per_page)
            sources = _pieces(self.pools, page, slice(None), aligned_slice(part, size))
            targets = _pieces(self.buffers, buffer, self.heads_of(place), aligned_slice(index, size))
            for source, target in zip(sources, targets, strict=True):
                pltpu.async_copy(source, target, self.semaphores.at[buffer])

        batches = lax.div(count, COPIES_PER_TURN)

        @pl.loop(0, batches)
        def start_batch(batch: jax.Array) -> None:
            pl.loop(0, COPIES_PER_TURN, unroll=True)(
                lambda index: start_copy(batch * COPIES_PER_TURN + index)
            )

        pl.loop(batches * COPIES_PER_TURN, count)(start_copy)


def _pieces(
    arrays: list[jax.Ref], page: Index, heads: slice | pl.Slice, positions: pl.Slice
) -> list[jax.Ref]:
    """Positions are axis 1 of a page's entries, and axis 2 of its scales."""
    return [array.at[page, heads, *[slice(None)] * axis, positions] for axis, array in enumerate(arrays)]
