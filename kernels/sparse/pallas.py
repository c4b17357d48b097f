"""The indexer as a Pallas TPU kernel. Keys stream in as attention's context does, and only picks go out."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.pallas_blocks import (
    LANES,
    Runs,
    block_size,
    cut_rows,
    in_entries,
)
from podline.kernels.attention.pallas_stream import ContextStream, stream_memory
from podline.kernels.attention.rows import Rows
from podline.kernels.chip import kernel_vmem_bytes
from podline.kernels.sparse.pallas_top_k import TILE_POSITIONS, Choice, write_best
from podline.kernels.sparse.plain import entries_seen

_MOST_BLOCK_TOKENS = 8
_CONTEXT_TOKENS = 2048


def takes_block(block: int) -> bool:
    return LANES % block == 0


@partial(jax.jit, static_argnames=("choice", "rate"))
def pick(
    queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows, choice: Choice, rate: int = 1
) -> jax.Array:
    """See `podline.kernels.sparse.pick`."""
    tokens, heads, _ = queries.shape
    longest = rows.page_tables.shape[1] * unpack(pages)[0].shape[2]
    context, room = block_size(longest, _CONTEXT_TOKENS, LANES), pl.align_to(longest, TILE_POSITIONS)
    # A block's tokens share the keys that are fetched, and all of their scores stay in VMEM.
    block_tokens = block_size(_MOST_BLOCK_TOKENS, kernel_vmem_bytes() * 3 // 4 // (4 * room), least=1)
    grid, lines = pl.cdiv(tokens, block_tokens), pl.cdiv(choice.count, LANES)
    pools, stream_scratch = stream_memory(pages, context)
    seen = entries_seen(rows, grid * block_tokens, rate)
    tiles = pl.cdiv(seen.reshape(grid, -1).max(axis=1), TILE_POSITIONS)
    by_token = [
        *(
            jnp.pad(part, ((0, -tokens % block_tokens), (0, 0), (0, 0)))
            for part in (queries, jnp.broadcast_to(weights[..., None], (tokens, heads, LANES)))
        ),
        jnp.broadcast_to(seen[:, None, None], (len(seen), 1, LANES)),
    ]

    def block_of(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((block_tokens, *shape), lambda block, *_: (block, 0, 0))

    runs = in_entries(cut_rows(rows, grid, block_tokens), rate)
    picks = pl.pallas_call(
        partial(_pick_for_block, pages_per_slot=rows.page_tables.shape[1], dtype=pages.dtype, choice=choice),
        out_shape=jax.ShapeDtypeStruct((len(seen), lines, LANES), jnp.int32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(grid,),
            in_specs=[
                *(block_of(*part.shape[1:]) for part in by_token),
                [pl.BlockSpec(memory_space=pl.ANY)] * len(pools),
            ],
            out_specs=block_of(lines, LANES),
            scratch_shapes=[pltpu.VMEM((block_tokens, room // LANES, LANES), jnp.int32), stream_scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=kernel_vmem_bytes()
        ),
        name="indexer_picks",
    )(runs, rows.page_tables.ravel(), tiles, *by_token, pools)
    return picks.reshape(len(seen), -1)[:tokens, : choice.count]


def _pick_for_block(
    runs: Runs,
    page_tables: jax.Ref,
    tiles: jax.Ref,
    queries: jax.Ref,
    weights: jax.Ref,
    seen: jax.Ref,
    pools: list[jax.Ref],
    picks: jax.Ref,
    scores: jax.Ref,
    stream_scratch: list[Any],
    *,
    pages_per_slot: int,
    dtype: DTypeLike,
    choice: Choice,
) -> None:
    block = pl.program_id(0)
    stream = ContextStream(runs, page_tables, pages_per_slot, None, pools, *stream_scratch)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    multiply = partial(jnp.einsum, "hd,sd->hs", precision=precision, preferred_element_type=jnp.float32)
    pl.when(block == 0)(stream.open)

    @pl.loop(runs.block_bounds[block], runs.block_bounds[block + 1])
    def score_run(run: jax.Array) -> None:
        start, end = (runs.bounds[run + side] - block * queries.shape[0] for side in (0, 1))

        @pl.loop(0, stream.block_count(run))
        def score_context_block(index: jax.Array) -> None:
            entries, *scales = stream.take(run, index)
            lines = stream.block_tokens // LANES

            @pl.loop(start, end)
            def score_token(token: jax.Array) -> None:
                query = queries[token]
                keys = lax.bitcast_convert_type(entries[0], dtype).astype(queries.dtype)
                if scales:  # Each half of a key has its own. A half of the lanes is masked, and not cut off.
                    halves = 2 * lax.broadcasted_iota(jnp.int32, query.shape, 1) >= query.shape[1]
                    first, second = jnp.where(halves, 0, query), jnp.where(halves, query, 0)
                    products = (
                        multiply(first, keys) * scales[0][0, :1] + multiply(second, keys) * scales[0][0, 1:]
                    )
                else:
                    products = multiply(query, keys)
                weighted = jnp.maximum(products, 0) * jnp.tile(weights[token], lines)
                bits = lax.bitcast_convert_type(weighted.sum(axis=0, keepdims=True), jnp.int32)
                for line, part in enumerate(jnp.split(bits, lines, axis=1)):
                    scores[token, pl.ds(index * lines + line, 1)] = part

    picks[...] = jnp.full(picks.shape, -1, jnp.int32)
    pl.when(tiles[block] > 0)(lambda: write_best(scores, seen, tiles[block], picks, choice))
