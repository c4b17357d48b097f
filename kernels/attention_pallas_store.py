"""The Pallas TPU kernel that writes new keys and values into their pages.

A DMA can't address one position of a page, only whole tiles of them. So each tile that gains a token
is read into VMEM, merged there and written back. No two rows of a call may write to the same page.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention_pallas_runs import TILE, Runs, aligned_slice, block_size, cut_rows
from podline.kernels.rows import Rows

_VMEM_BYTES = 32 << 20
_TILE_BUFFER_BYTES = 4 << 20


def store(
    keys: jax.Array, values: jax.Array, pages: jax.Array, rows: Rows, interpret: bool | pltpu.InterpretParams
) -> jax.Array:
    """Write each token's key and value to its place in `pages`. Padding writes nothing."""
    _, kv_heads, page_size, width = pages.shape
    # In a block of decode rows, every token brings a tile of its own.
    tile_bytes = kv_heads * TILE * width * pages.dtype.itemsize
    block_tokens = block_size(len(keys), _TILE_BUFFER_BYTES // tile_bytes)
    blocks = pl.cdiv(len(keys), block_tokens)
    runs = cut_rows(rows, blocks, block_tokens, at_tiles=True)
    run_pages = rows.page_tables[runs.slots, runs.positions // page_size]
    entries = jnp.concatenate([keys, values], axis=-1).astype(pages.dtype)
    entries = jnp.pad(entries, ((0, -len(keys) % block_tokens), (0, 0), (0, 0))).swapaxes(0, 1)
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        _store_block,
        out_shape=jax.ShapeDtypeStruct.like(pages),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(blocks,),
            in_specs=[pl.BlockSpec((kv_heads, block_tokens, width), lambda block, *_: (0, block, 0)), in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[
                pltpu.VMEM((block_tokens, kv_heads, TILE, width), pages.dtype),
                pltpu.SemaphoreType.DMA,
            ],
        ),
        input_output_aliases={len(runs) + 2: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["arbitrary"], vmem_limit_bytes=_VMEM_BYTES),
        interpret=interpret,
        name="store_keys_and_values",
    )(runs, run_pages, entries, pages)


def _store_block(
    runs: Runs,
    run_pages: jax.Ref,
    entries: jax.Ref,
    _aliased_pages: jax.Ref,
    pages: jax.Ref,
    tiles: jax.Ref,
    semaphore: jax.Ref,
) -> None:
    block = pl.program_id(0)
    block_tokens, page_size = entries.shape[1], pages.shape[2]
    first_run = runs.block_bounds[block]
    for_each_run = pl.loop(first_run, runs.block_bounds[block + 1])

    def tile_in_pool(run: jax.Array) -> jax.Ref:
        return pages.at[run_pages[run], :, aligned_slice(runs.positions[run] % page_size // TILE, TILE)]

    def tile_in_vmem(run: jax.Array) -> jax.Ref:
        return tiles.at[run - first_run]

    def run_tokens(run: jax.Array) -> jax.Array:
        return runs.bounds[run + 1] - runs.bounds[run]

    def entries_around(token: jax.Array) -> jax.Array:
        tile = entries[:, aligned_slice(token % block_tokens // TILE, TILE)]
        return tile.astype(jnp.float32)  # only 32-bit rows can be rolled

    @for_each_run
    def start_reads(run: jax.Array) -> None:
        read = pltpu.make_async_copy(tile_in_pool(run), tile_in_vmem(run), semaphore)
        pl.when(run_tokens(run) < TILE)(read.start)

    @for_each_run
    def finish_reads(run: jax.Array) -> None:
        read = pltpu.make_async_copy(tile_in_pool(run), tile_in_vmem(run), semaphore)
        pl.when(run_tokens(run) < TILE)(read.wait)

    @for_each_run
    def merge_and_start_writes(run: jax.Array) -> None:
        tile, offset = tile_in_vmem(run), runs.positions[run] % TILE
        start, end = runs.bounds[run], runs.bounds[run + 1]
        index = lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        # A run may straddle two tiles of the entries. Wrap it around one, and turn that to its place.
        wrapped = jnp.where(index >= start % TILE, entries_around(start), entries_around(end - 1))
        placed = pltpu.roll(wrapped, (offset - start) % TILE, axis=1)
        is_new = (offset <= index) & (index < offset + run_tokens(run))
        tile[...] = jnp.where(is_new, placed.astype(tile.dtype), tile[...])
        pltpu.async_copy(tile, tile_in_pool(run), semaphore)

    # The next block may go on in this block's last tile.
    @for_each_run
    def finish_writes(run: jax.Array) -> None:
        pltpu.make_async_copy(tile_in_vmem(run), tile_in_pool(run), semaphore).wait()
