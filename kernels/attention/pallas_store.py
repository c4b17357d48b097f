"""The Pallas TPU kernel that writes new entries, and their scales, into their pages.

A DMA can't address one position of a page, only whole tiles of them. So each tile that gains a token
is read into VMEM, merged there and written back. No two rows of a call may write to the same page.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention.pages import Pages, ScaledPages, encode, unpack
from podline.kernels.attention.pallas_blocks import (
    LANES,
    Runs,
    Shaped,
    aligned_slice,
    block_size,
    cut_rows,
    tile_positions,
)
from podline.kernels.attention.rows import Rows
from podline.kernels.chip import kernel_vmem_bytes

_TILE_BUFFER_BYTES = 4 << 20


class Tiling(NamedTuple):
    """Positions lie along `axis` of a page, and are copied `size` at a time."""

    axis: int
    size: int

    def shape(self, pool: Shaped, positions: int) -> tuple[int, ...]:
        """A page's shape, with another number of positions."""
        return tuple(positions if axis == self.axis else size for axis, size in enumerate(pool.shape[1:]))

    def tile_bytes(self, pool: Shaped) -> int:
        return math.prod(self.shape(pool, self.size)) * pool.dtype.itemsize

    def block_tokens(self, pool: Shaped, tokens: int) -> int:
        # In a block of decode rows, every token brings a tile of its own.
        return block_size(tokens, _TILE_BUFFER_BYTES // self.tile_bytes(pool), self.size)

    def tile_around(self, ref: jax.Ref, position: jax.Array) -> jax.Ref:
        tile = aligned_slice(lax.div(position, self.size), self.size)
        return ref.at[*[slice(None)] * self.axis, tile]


def tilings(entries: Shaped) -> tuple[Tiling, Tiling]:
    """Of the entries, and of the scales."""
    return Tiling(1, tile_positions(entries.dtype)), Tiling(2, LANES)


@partial(jax.jit, static_argnames="interpret")
def store(
    first: jax.Array,
    second: jax.Array,
    pages: Pages,
    rows: Rows,
    interpret: bool | pltpu.InterpretParams = False,
) -> Pages:
    """See `podline.kernels.attention.plain.store`."""
    entries, scales = unpack(pages)
    new_entries, new_scales = encode(first, second, pages.dtype)
    of_entries, of_scales = tilings(entries)
    entries = _store(new_entries, entries, rows, of_entries, interpret)
    if scales is None or new_scales is None:
        return entries
    return ScaledPages(entries, _store(new_scales, scales, rows, of_scales, interpret), pages.dtype)


def _store(
    new: jax.Array, pool: jax.Array, rows: Rows, tiling: Tiling, interpret: bool | pltpu.InterpretParams
) -> jax.Array:
    block_tokens = tiling.block_tokens(pool, len(new))
    blocks = pl.cdiv(len(new), block_tokens)
    runs = cut_rows(rows, blocks, block_tokens, tile=tiling.size)
    run_pages = rows.page_tables[runs.slots, runs.positions // pool.shape[1 + tiling.axis]]
    new = jnp.moveaxis(jnp.pad(new, ((0, -len(new) % block_tokens), (0, 0), (0, 0))), 0, tiling.axis)
    new_block = pl.BlockSpec(
        tiling.shape(pool, block_tokens),
        lambda block, *_: tuple(block if axis == tiling.axis else 0 for axis in range(3)),
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        partial(_store_block, tiling=tiling),
        out_shape=jax.ShapeDtypeStruct.like(pool),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(blocks,),
            in_specs=[new_block, in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[
                pltpu.VMEM((block_tokens, *tiling.shape(pool, tiling.size)), pool.dtype),
                pltpu.SemaphoreType.DMA,
            ],
        ),
        input_output_aliases={len(runs) + 2: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=kernel_vmem_bytes()
        ),
        interpret=interpret,
        name="store_keys_and_values",
    )(runs, run_pages, new, pool)


def _store_block(
    runs: Runs,
    run_pages: jax.Ref,
    new: jax.Ref,
    _aliased_pool: jax.Ref,
    pool: jax.Ref,
    tiles: jax.Ref,
    semaphore: jax.Ref,
    *,
    tiling: Tiling,
) -> None:
    block, (axis, size) = pl.program_id(0), tiling
    block_tokens, page_size = new.shape[axis], pool.shape[1 + axis]
    first_run = runs.block_bounds[block]
    for_each_run = pl.loop(first_run, runs.block_bounds[block + 1])

    def tile_in_pool(run: jax.Array) -> jax.Ref:
        return tiling.tile_around(pool.at[run_pages[run]], runs.positions[run] % page_size)

    def tile_in_vmem(run: jax.Array) -> jax.Ref:
        return tiles.at[run - first_run]

    def run_tokens(run: jax.Array) -> jax.Array:
        return runs.bounds[run + 1] - runs.bounds[run]

    def new_around(token: jax.Array) -> jax.Array:
        tile = tiling.tile_around(new, token % block_tokens)
        return tile[...].astype(jnp.float32)  # only 32-bit rows can be rolled

    @for_each_run
    def start_reads(run: jax.Array) -> None:
        read = pltpu.make_async_copy(tile_in_pool(run), tile_in_vmem(run), semaphore)
        pl.when(run_tokens(run) < size)(read.start)

    @for_each_run
    def finish_reads(run: jax.Array) -> None:
        read = pltpu.make_async_copy(tile_in_pool(run), tile_in_vmem(run), semaphore)
        pl.when(run_tokens(run) < size)(read.wait)

    @for_each_run
    def merge_and_start_writes(run: jax.Array) -> None:
        tile, offset = tile_in_vmem(run), runs.positions[run] % size
        start, end = runs.bounds[run], runs.bounds[run + 1]
        index = lax.broadcasted_iota(jnp.int32, tile.shape, axis)
        # A run may straddle two tiles of what is new. Wrap it around one, and turn that to its place.
        wrapped = jnp.where(index >= start % size, new_around(start), new_around(end - 1))
        placed = pltpu.roll(wrapped, (offset - start) % size, axis=axis)
        is_new = (offset <= index) & (index < offset + run_tokens(run))
        tile[...] = jnp.where(is_new, placed.astype(tile.dtype), tile[...])
        pltpu.async_copy(tile, tile_in_pool(run), semaphore)

    # The next block may go on in this block's last tile.
    @for_each_run
    def finish_writes(run: jax.Array) -> None:
        pltpu.make_async_copy(tile_in_vmem(run), tile_in_pool(run), semaphore).wait()
