"""The indexer's scores as a Pallas TPU kernel. Keys stream in as the context of attention does."""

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
    aligned_slice,
    block_size,
    cut_rows,
    vmem_bytes,
)
from podline.kernels.attention.pallas_stream import ContextStream, stream_memory
from podline.kernels.attention.rows import Rows

_BLOCK_TOKENS = 8  # Their scores for the longest sequence must fit in VMEM twice.
_CONTEXT_TOKENS = 2048


@partial(jax.jit, static_argnames="rate")
def score(queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows, rate: int = 1) -> jax.Array:
    """See `podline.kernels.sparse.plain.score`."""
    tokens, heads, _ = queries.shape
    longest = rows.page_tables.shape[1] * unpack(pages)[0].shape[2]
    context, grid = block_size(longest, _CONTEXT_TOKENS, LANES), pl.cdiv(tokens, _BLOCK_TOKENS)
    room = pl.cdiv(longest, context) * context
    pools, stream_scratch = stream_memory(pages, context)
    by_token = [
        jnp.pad(part, ((0, -tokens % _BLOCK_TOKENS), (0, 0), (0, 0)))
        for part in (queries, jnp.broadcast_to(weights[..., None], (tokens, heads, LANES)))
    ]
    runs = cut_rows(rows, grid, _BLOCK_TOKENS)
    runs = runs._replace(ends=jnp.maximum(runs.ends // rate, 1))
    scores = pl.pallas_call(
        partial(_score_block, pages_per_slot=rows.page_tables.shape[1], dtype=pages.dtype),
        out_shape=jax.ShapeDtypeStruct((grid * _BLOCK_TOKENS, room), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(grid,),
            in_specs=[
                *(
                    pl.BlockSpec((_BLOCK_TOKENS, *part.shape[1:]), lambda block, *_: (block, 0, 0))
                    for part in by_token
                ),
                [pl.BlockSpec(memory_space=pl.ANY)] * len(pools),
            ],
            out_specs=pl.BlockSpec((_BLOCK_TOKENS, room), lambda block, *_: (block, 0)),
            scratch_shapes=[stream_scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=vmem_bytes() // 2
        ),
        name="indexer_scores",
    )(runs, rows.page_tables.ravel(), *by_token, pools)
    return scores[:tokens]


def _score_block(
    runs: Runs,
    page_tables: jax.Ref,
    queries: jax.Ref,
    weights: jax.Ref,
    pools: list[jax.Ref],
    scores: jax.Ref,
    stream_scratch: list[Any],
    *,
    pages_per_slot: int,
    dtype: DTypeLike,
) -> None:
    block = pl.program_id(0)
    stream = ContextStream(runs, page_tables, pages_per_slot, None, pools, *stream_scratch)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    multiply = partial(jnp.einsum, "hd,sd->hs", precision=precision, preferred_element_type=jnp.float32)
    pl.when(block == 0)(stream.open)

    @pl.loop(runs.block_bounds[block], runs.block_bounds[block + 1])
    def score_run(run: jax.Array) -> None:
        start, end = (runs.bounds[run + side] - block * _BLOCK_TOKENS for side in (0, 1))

        @pl.loop(0, stream.block_count(run))
        def score_context_block(index: jax.Array) -> None:
            entries, *scales = stream.take(run, index)
            positions = aligned_slice(index, stream.block_tokens)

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
                weighted = jnp.maximum(products, 0) * jnp.tile(weights[token], stream.block_tokens // LANES)
                is_own = lax.broadcasted_iota(jnp.int32, (_BLOCK_TOKENS, stream.block_tokens), 0) == token
                scores[:, positions] = jnp.where(
                    is_own, weighted.sum(axis=0, keepdims=True), scores[:, positions]
                )
