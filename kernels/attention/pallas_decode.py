"""Attention for several decode rows at once, as a Pallas TPU kernel.

A shard often has one KV head, and a row of one token then leaves the chip waiting on each matmul and softmax
in turn. Here rows go abreast, as if they were more heads. They are sorted by length, so that those end
together.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.pallas_blocks import LANES, TILE, Runs, decoding_rows
from podline.kernels.attention.pallas_softmax import Context, Layout, OnlineSoftmax
from podline.kernels.attention.pallas_stream import ContextStream, Index, stream_memory
from podline.kernels.attention.rows import Rows
from podline.kernels.chip import kernel_vmem_bytes


def read_abreast(
    queries: jax.Array,
    pages: Pages,
    rows: Rows,
    page_tables: jax.Array,
    sinks: jax.Array | None,
    layout: Layout,
    results: Sequence[tuple[int, Any]],
    interpret: Any,
) -> tuple[jax.Array, list[jax.Array]]:
    """For the `decoding_rows`: each one's token, and its `results`.

    Other places have a token past the last.
    """
    (tokens, heads, _), kv_heads, abreast = queries.shape, unpack(pages)[0].shape[1], layout.blocks.abreast
    count, group, room = (
        decoding_rows(rows),
        heads // kv_heads,
        pl.align_to(min(tokens, len(rows.lengths)), abreast),
    )
    pools, stream_scratch = stream_memory(pages, layout.blocks.prefill.span, abreast)
    place = jnp.arange(room)
    lengths = jnp.where(place < count, rows.lengths[place], 0)
    copy = math.gcd(pools[0].shape[2], layout.blocks.prefill.span)
    skipped = jnp.maximum(lengths - layout.window, 0) // copy * copy if layout.window else 0
    order = jnp.argsort(skipped - lengths)
    block_bounds = jnp.minimum(jnp.arange(0, room + 1, abreast), count)
    runs = Runs(block_bounds, place, lengths[order] - 1, lengths[order], rows.slots[order])

    block_shape = abreast * kv_heads, pl.align_to(group, TILE)

    def in_lines(by_head: jax.Array) -> jax.Array:
        return jnp.pad(by_head.reshape(-1, group, by_head.shape[-1]), ((0, 0), (0, -group % TILE), (0, 0)))

    def block_of(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((*block_shape, lanes), lambda block, *_: (block, 0, 0))

    starts = (
        [] if sinks is None else [in_lines(jnp.tile(sinks[:, None] * math.log2(math.e), (abreast, LANES)))]
    )
    outputs = pl.pallas_call(
        partial(_attend_rows, layout=layout),
        out_shape=[
            jax.ShapeDtypeStruct.like(queries).update(
                shape=(room * kv_heads, block_shape[1], lanes), dtype=dtype
            )
            for lanes, dtype in results
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(count, abreast),),
            in_specs=[
                block_of(queries.shape[2]),
                [pl.BlockSpec(each.shape, lambda *_: (0, 0, 0)) for each in starts],
                [pl.BlockSpec(memory_space=pl.ANY)] * len(pools),
            ],
            out_specs=[block_of(lanes) for lanes, _ in results],
            scratch_shapes=[
                stream_scratch,
                [pltpu.VMEM((*block_shape, lanes), jnp.float32) for lanes in (LANES, LANES, results[0][0])],
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"],
            vmem_limit_bytes=kernel_vmem_bytes(),
            disable_bounds_checks=True,
        ),
        interpret=interpret,
        name="decode_paged_attention",
    )(runs, page_tables, in_lines(queries[order]), starts, pools)
    return jnp.where(order < count, order, tokens), [
        each[:, :group].reshape(room, heads, -1) for each in outputs
    ]


def _attend_rows(
    runs: Runs,
    page_tables: jax.Ref,
    queries: jax.Ref,
    sinks: list[jax.Ref],
    pools: list[jax.Ref],
    result: jax.Ref,
    *others: Any,
    layout: Layout,
) -> None:
    *log_totals, stream_scratch, softmax_state = others
    stream = ContextStream(runs, page_tables, layout.pages_per_slot, layout.window, pools, *stream_scratch)
    softmax = OnlineSoftmax(queries.shape[1], *softmax_state)
    first, window = pl.program_id(0) * stream.abreast, layout.window
    heads, positions = pl.ds(0, queries.shape[0]), pl.ds(0, stream.block_tokens)

    pl.when(first == 0)(stream.open)
    softmax.reset(*sinks)

    @pl.loop(0, stream.block_count(first))
    def attend_context_block(block: jax.Array) -> None:
        buffers = stream.take(first, block)

        @stream.for_each_place
        def clear(place: Index) -> None:
            own = Context(layout, result.shape[2], *(each.at[stream.heads_of(place)] for each in buffers))
            own.clear_values_from(stream.used(first + place, block), stream.block_tokens)

        def mask(run: jax.Array, scores: jax.Array) -> jax.Array:
            seen = stream.first_position(run, block) + lax.broadcasted_iota(
                jnp.int32, (1, 1, stream.block_tokens), 2
            )
            visible = seen < runs.ends[run]
            if window:
                visible &= seen >= (
                    runs.positions[run] & -window if layout.chunked else runs.ends[run] - window
                )
            return jnp.where(visible, scores, -jnp.inf)

        context = Context(layout, result.shape[2], *buffers)
        by_row = jnp.split(context.scores(queries[...], heads, positions), stream.abreast)
        scores = jnp.concatenate([mask(first + place, own) for place, own in enumerate(by_row)])
        softmax.add(
            (heads,),
            True,
            scores,
            partial(context.weigh, heads=heads, positions=positions, dtype=queries.dtype),
        )

    softmax.write_result(result, *log_totals)
