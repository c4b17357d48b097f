"""Ragged paged attention as a Pallas TPU kernel, on the plain form's pages.

The queries that share a KV head form a matrix with one *line* for each (token, query head). `read` walks
it in blocks of tokens. For each run of a block, the row's context streams from HBM through two buffers, and
an online softmax folds it into the run's lines. Copies stay one context block ahead, across runs and blocks.

A head of 64 shares its 128 lanes between key and value, and is never taken apart: the query is padded with
zeros where it meets the value, and the half of the result that comes from the key is dropped.

The rows of one token with which a step begins are left to pallas_decode.py, where that takes several at once.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from podline.kernels.attention.pages import DTYPES, Pages, is_scaled, unpack
from podline.kernels.attention.pallas_blocks import (
    LANES,
    MASK_TOKENS,
    TILE,
    Blocks,
    Runs,
    Step,
    aligned_slice,
    choose_blocks,
    cut_rows,
    decoding_rows,
    in_entries,
    operand_widths,
)
from podline.kernels.attention.pallas_decode import read_abreast
from podline.kernels.attention.pallas_softmax import Context, Layout, OnlineSoftmax, across
from podline.kernels.attention.pallas_store import store
from podline.kernels.attention.pallas_stream import ContextStream, stream_memory
from podline.kernels.attention.rows import Rows
from podline.kernels.chip import kernel_vmem_bytes
from podline.kernels.invariance import is_invariant

HEAD_DIMS = (64, 128, 256, 512)

# v5e, v6e and 7x each have 1 MiB of scalar memory. The rest is for the runs and the compiler's own use.
_PAGE_TABLE_BYTES = (1024 - 64) << 10


def page_size_multiple(dtype: DTypeLike) -> int:
    """A page fills whole tiles. The scales of an 8-bit page have their positions along the lanes."""
    return LANES if is_scaled(dtype) else TILE


def smallest_page_size(slots: int, max_model_len: int, dtype: DTypeLike = "bfloat16") -> int:
    """The least power of two that suits `dtype` and at which the page tables fit in a TPU's scalar memory."""
    pages_per_slot = _PAGE_TABLE_BYTES // 4 // slots
    return max(page_size_multiple(dtype), pl.next_power_of_2(pl.cdiv(max_model_len, pages_per_slot)))


def attend(
    queries: jax.Array,
    keys: jax.Array | None,
    values: jax.Array | None,
    pages: Pages,
    rows: Rows,
    *,
    interpret: bool | pltpu.InterpretParams = False,
    **options: Any,
) -> tuple[jax.Array, Pages]:
    """See `podline.kernels.attention.attend`. With `interpret`, the kernels are simulated on the CPU."""
    if queries.shape[2] not in HEAD_DIMS:
        raise ValueError(f"TPU attention takes head sizes {HEAD_DIMS}, not {queries.shape[2]}")
    _check_supported(queries, pages)
    if keys is not None:
        pages = store(keys, values, pages, rows, interpret)
    return read(queries, pages, rows, interpret=interpret, **options), pages


def read(queries: jax.Array, pages: Pages, rows: Rows, **options: Any) -> jax.Array:
    """See `podline.kernels.attention.plain.read`."""
    return read_in_part(queries, pages, rows, with_totals=False, **options)[0]


_STATIC = (
    "scale",
    "cap",
    "window",
    "chunked",
    "latent_dim",
    "folds",
    "rate",
    "with_totals",
    "blocks",
    "interpret",
)


@partial(jax.jit, static_argnames=_STATIC)
def read_in_part(
    queries: jax.Array,
    pages: Pages,
    rows: Rows,
    *,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
    chunked: bool = False,
    sinks: jax.Array | None = None,
    ahead: jax.Array | None = None,
    masks: jax.Array | None = None,
    rate: int = 1,
    latent_dim: int | None = None,
    folds: int = 1,
    with_totals: bool = True,
    blocks: Blocks | None = None,
    interpret: bool | pltpu.InterpretParams = False,
) -> tuple[jax.Array, ...]:
    """The result, and the log of each softmax's total. By default `blocks` are chosen for the chip.

    With `masks`, [words, rows, 128], a token sees only the entries whose word has its bit, in the order of
    `MASK_TOKENS` tokens to a word. An entry may then stand for `rate` tokens.
    """
    entries, _ = unpack(pages)
    _check_supported(queries, pages)
    tokens, heads, key_dim = queries.shape
    pool_size, kv_heads = entries.shape[:2]
    group = heads // kv_heads
    key_width, value_width = operand_widths(key_dim, latent_dim)
    blocks = blocks or choose_blocks(
        queries, entries, latent_dim, folds, 0 if masks is None else masks[0].size
    )
    grid = pl.cdiv(tokens, blocks.tokens)

    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, key_width - key_dim)))
    lines = jnp.pad(queries, ((0, -tokens % blocks.tokens), (0, 0), (0, 0)))
    lines = lines.reshape(-1, kv_heads, group, key_width).swapaxes(0, 1).reshape(kv_heads, -1, key_width)
    # Flat, or scalar memory would pad each line. Clipped, because a bounds check on every copy
    # would be two thirds of the instructions that start it.
    page_tables = rows.page_tables.ravel().clip(0, pool_size - 1)
    pools, stream_scratch = stream_memory(pages, blocks.context)
    block_shape = kv_heads, blocks.tokens * group

    def block_of(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((*block_shape, lanes), lambda block, *_: (0, block, 0))

    # Each line's number stands in all of its lanes. The sinks repeat, so one whole tile of them will do.
    extras, extra_specs = {}, {}
    if sinks is not None:
        by_line = jnp.tile(sinks.reshape(kv_heads, group) * math.log2(math.e), TILE)
        extras["sinks"] = jnp.broadcast_to(by_line[..., None], (*by_line.shape, LANES))
        extra_specs["sinks"] = pl.BlockSpec(extras["sinks"].shape, lambda *_: (0, 0, 0))
    if ahead is not None:
        by_line = jnp.pad(ahead * group, (0, -tokens % blocks.tokens)).repeat(group)
        extras["ahead"] = jnp.broadcast_to(by_line[:, None], (len(by_line), LANES))
        extra_specs["ahead"] = pl.BlockSpec((block_shape[1], LANES), lambda block, *_: (block, 0))
    decoding = decoding_rows(rows) if blocks.abreast > 1 else 0
    runs = cut_rows(rows, grid, blocks.tokens, ahead=ahead, skipped=decoding)
    if masks is not None:
        runs = in_entries(runs, rate)
        bits = (1 << jnp.arange(MASK_TOKENS)).repeat(group)
        extras |= {"masks": masks, "bits": jnp.broadcast_to(bits[:, None], (len(bits), LANES))}
        words = blocks.tokens // MASK_TOKENS, *masks.shape[1:]
        extra_specs["masks"] = pl.BlockSpec(words, lambda block, *_: (block, 0, 0))
        extra_specs["bits"] = pl.BlockSpec(extras["bits"].shape, lambda *_: (0, 0))

    layout = Layout(
        blocks, pages.dtype, rows.page_tables.shape[1], scale, cap, window, chunked, latent_dim, folds
    )
    results = [(value_width, lines.dtype), (LANES, jnp.float32)][: 1 + with_totals]
    outputs = pl.pallas_call(
        partial(_attend_block, layout=layout),
        out_shape=[
            jax.ShapeDtypeStruct.like(lines).update(shape=(*lines.shape[:2], lanes), dtype=dtype)
            for lanes, dtype in results
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(grid,),
            in_specs=[block_of(key_width), extra_specs, [pl.BlockSpec(memory_space=pl.ANY)] * len(pools)],
            out_specs=[block_of(lanes) for lanes, _ in results],
            scratch_shapes=[
                stream_scratch,
                [pltpu.VMEM((*block_shape, lanes), jnp.float32) for lanes in (LANES, LANES, value_width)],
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"],
            vmem_limit_bytes=kernel_vmem_bytes(),
            disable_bounds_checks=True,
        ),
        interpret=interpret,
        name="ragged_paged_attention",
    )(runs, page_tables, lines, extras, pools)
    outputs = [
        each.reshape(kv_heads, -1, group, lanes).swapaxes(0, 1).reshape(-1, heads, lanes)[:tokens]
        for each, (lanes, _) in zip(outputs, results, strict=True)
    ]
    if blocks.abreast > 1:
        order, decoded = read_abreast(queries, pages, rows, page_tables, sinks, layout, results, interpret)
        outputs = [each.at[order].set(own, mode="drop") for each, own in zip(outputs, decoded, strict=True)]
    result, *totals = outputs
    return result[..., -(latent_dim or key_dim) :], *(each[..., 0] for each in totals)


def _check_supported(queries: jax.Array, pages: Pages) -> None:
    if queries.dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"TPU attention takes bfloat16 or float32 queries, not {queries.dtype}")
    if pages.dtype.name not in DTYPES:
        raise ValueError(f"TPU attention takes pages of {', '.join(DTYPES)}, not {pages.dtype}")
    page_size, multiple = unpack(pages)[0].shape[2], page_size_multiple(pages.dtype)
    if page_size % multiple:
        raise ValueError(
            f"TPU attention needs {pages.dtype} pages of a multiple of {multiple} tokens, not {page_size}"
        )


def _attend_block(
    runs: Runs,
    page_tables: jax.Ref,
    queries: jax.Ref,
    extras: dict[str, jax.Ref],
    pools: list[jax.Ref],
    result: jax.Ref,
    *others: Any,
    layout: Layout,
) -> None:
    *log_totals, stream_scratch, softmax_state = others
    block, blocks, window = pl.program_id(0), layout.blocks, layout.window
    kv_heads, block_lines, _ = queries.shape
    group = block_lines // blocks.tokens
    stream = ContextStream(
        runs,
        page_tables,
        layout.pages_per_slot,
        window,
        pools,
        *stream_scratch,
        alignment=blocks.prefill.span if is_invariant.value else 1,
    )  # type: ignore[misc]
    softmax = OnlineSoftmax(blocks.prefill.lines, *softmax_state)

    pl.when(block == 0)(stream.open)
    softmax.reset(extras.get("sinks"))
    ahead, masks = extras.get("ahead"), extras.get("masks")

    @pl.loop(runs.block_bounds[block], runs.block_bounds[block + 1])
    def attend_run(run: jax.Array) -> None:
        start = runs.bounds[run] * group - block * block_lines
        end = runs.bounds[run + 1] * group - block * block_lines
        # A decode row, one with drafts, or a scrap of a prompt.
        is_short = end - start <= max(2 * blocks.decode.lines, blocks.prefill.lines // 4)

        @pl.loop(0, stream.block_count(run))
        def attend_context_block(context_block: jax.Array) -> None:
            context = Context(layout, result.shape[2], *stream.take(run, context_block))
            used = stream.used(run, context_block)
            context.clear_values_from(used, pl.align_to(used, blocks.decode.span))
            first_position = stream.first_position(run, context_block)
            distance = first_position - runs.positions[run]

            def first_line_at(offset: jax.Array) -> jax.Array:
                """Of the token at an offset in the context. Comparing lines avoids a vector division."""
                return start + jnp.maximum(distance + offset, 0) * group

            def attend_span(heads: pl.Slice, step: Step, span: jax.Array) -> None:
                positions, offset = aligned_slice(span, step.span), span * step.span
                stop = jnp.minimum(end, first_line_at(offset + step.span - 1 + window)) if window else end
                first = first_line_at(offset) if ahead is None and masks is None else start

                @pl.loop(lax.div(first, step.lines), pl.cdiv(stop, step.lines))
                def attend_tile(tile: jax.Array) -> None:
                    lines = heads, aligned_slice(tile, step.lines)
                    line = tile * step.lines + lax.broadcasted_iota(jnp.int32, (1, step.lines, 1), 1)
                    in_run = (start <= line) & (line < end)
                    line = jnp.where(in_run, line, -1)
                    offsets = offset + lax.broadcasted_iota(jnp.int32, (1, 1, step.span), 2)
                    last_seen = line
                    if ahead is not None:
                        last_seen = jnp.where(in_run, line + across(ahead[lines[1]][None], offsets), -1)
                    visible = first_line_at(offsets) <= last_seen
                    if masks is not None:
                        visible = in_run & _marked(masks, extras["bits"], step, tile, first_position + offset)
                    if window:
                        into_chunk = (first_position + offsets) & (window - 1) if layout.chunked else 0
                        visible &= line < first_line_at(offsets + window - into_chunk)
                    scores = jnp.where(visible, context.scores(queries[lines], heads, positions), -jnp.inf)
                    weigh = partial(context.weigh, heads=heads, positions=positions, dtype=queries.dtype)
                    softmax.add(lines, in_run, scores, weigh)

            def attend_in_steps(step: Step) -> None:
                @pl.loop(0, kv_heads // step.heads)
                def attend_heads(index: jax.Array) -> None:
                    heads = aligned_slice(index, step.heads)
                    pl.loop(0, pl.cdiv(used, step.span))(partial(attend_span, heads, step))

            if blocks.decode == blocks.prefill:
                attend_in_steps(blocks.prefill)
            else:
                pl.when(is_short)(partial(attend_in_steps, blocks.decode))
                pl.when(~is_short)(partial(attend_in_steps, blocks.prefill))

    softmax.write_result(result, *log_totals)


def _marked(masks: jax.Ref, bits: jax.Ref, step: Step, tile: jax.Array, first: jax.Array) -> jax.Array:
    """For a tile of lines, whose tokens share a word, and the span from position `first` on."""
    tiles, row = bits.shape[0] // step.lines, lax.div(first, LANES)
    own = bits[aligned_slice(lax.rem(tile, tiles), step.lines)]
    words = (masks[lax.div(tile, tiles), pl.ds(row + each, 1)] for each in range(step.span // LANES))
    return jnp.concatenate([own & word for word in words], axis=1)[None] != 0
