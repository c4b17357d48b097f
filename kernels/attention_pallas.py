"""Ragged paged attention as a Pallas TPU kernel, on the same page layout as the plain form.

The queries that share a KV head form a matrix with one *line* for each (token, query head). The grid walks
it in blocks of tokens. For each run of a block, the row's context streams from HBM through two buffers, and
an online softmax folds it into the run's lines. Copies stay one context block ahead, across runs and blocks.

A head of 64 shares its 128 lanes between key and value, and is never taken apart: the query is padded with
zeros where it meets the value, and the half of the result that comes from the key is dropped.
"""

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

from podline.kernels.attention_pallas_runs import TILE, Runs, aligned_slice, block_size, cut_rows
from podline.kernels.attention_pallas_store import store
from podline.kernels.pages import is_scaled
from podline.kernels.rows import Rows

HEAD_DIMS = (64, 128)

LANES = 128

# v5e, v6e and 7x each have 1 MiB of scalar memory. The rest is for the runs and the compiler's own use.
_PAGE_TABLE_BYTES = (1024 - 64) << 10

# 7x has the least VMEM, 64 MiB. A line takes up to 3.5 KiB of it, in queries, results and softmax state.
_VMEM_BYTES = 48 << 20
_BLOCK_LINES = 8192  # over all KV heads
_BLOCK_TOKENS = 256
_CONTEXT_BUFFER_BYTES = 2 << 20
_CONTEXT_BLOCK_TOKENS = 512
_PREFILL_TILE_LINES = 256


def smallest_page_size(slots: int, max_model_len: int, dtype: str = "bfloat16") -> int:
    """The least power of two from 16 up at which the page tables fit in a TPU's scalar memory."""
    pages_per_slot = _PAGE_TABLE_BYTES // 4 // slots
    return max(
        LANES if is_scaled(dtype) else TILE, pl.next_power_of_2(pl.cdiv(max_model_len, pages_per_slot))
    )


@partial(jax.jit, static_argnames=("scale", "window", "interpret"))
def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    rows: Rows,
    *,
    scale: float,
    window: int | None = None,
    interpret: bool | pltpu.InterpretParams = False,
) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.attention.attend`. With `interpret`, the kernels are simulated on the CPU."""
    if window or keys is None or isinstance(pages, tuple):
        raise NotImplementedError("TPU attention takes no window, shared KV or 8-bit pages yet")
    tokens, heads, head_dim = queries.shape
    _, kv_heads, _, width = pages.shape
    _check_supported(queries, pages)
    pages = store(keys, values, pages, rows, interpret)

    group = heads // kv_heads
    block_tokens = block_size(tokens, min(_BLOCK_TOKENS, _BLOCK_LINES // heads))
    blocks = pl.cdiv(tokens, block_tokens)
    tokens_per_buffer = _CONTEXT_BUFFER_BYTES // (kv_heads * width * pages.dtype.itemsize)
    context_tokens = max(LANES, block_size(_CONTEXT_BLOCK_TOKENS, tokens_per_buffer))

    lines = jnp.pad(queries, ((0, -tokens % block_tokens), (0, 0), (0, LANES - head_dim)))
    lines = lines.reshape(-1, kv_heads, group, LANES).swapaxes(0, 1).reshape(kv_heads, -1, LANES)
    # Flat, or scalar memory would pad each line. Clipped, because a bounds check on every copy
    # would be two thirds of the instructions that start it.
    page_tables = rows.page_tables.ravel().clip(0, len(pages) - 1)
    block_shape = (kv_heads, block_tokens * group, LANES)
    block_spec = pl.BlockSpec(block_shape, lambda block, *_: (0, block, 0))
    result = pl.pallas_call(
        partial(_attend_block, group=group, pages_per_slot=rows.page_tables.shape[1], scale=scale),
        out_shape=jax.ShapeDtypeStruct.like(lines),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(blocks,),
            in_specs=[block_spec, pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=block_spec,
            scratch_shapes=[
                pltpu.VMEM((2, kv_heads, context_tokens, width), pages.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                [pltpu.VMEM(block_shape, jnp.float32)] * 3,
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=_VMEM_BYTES, disable_bounds_checks=True
        ),
        interpret=interpret,
        name="ragged_paged_attention",
    )(cut_rows(rows, blocks, block_tokens), page_tables, lines, pages)
    result = result.reshape(kv_heads, -1, group, LANES).swapaxes(0, 1).reshape(-1, heads, LANES)
    return result[:tokens, :, -head_dim:], pages


def _check_supported(queries: jax.Array, pages: jax.Array) -> None:
    head_dim, page_size = queries.shape[2], pages.shape[2]
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"TPU attention takes head sizes {HEAD_DIMS}, not {head_dim}")
    if page_size % TILE:
        raise ValueError(f"TPU attention needs pages of a multiple of {TILE} tokens, not {page_size}")
    for dtype in (queries.dtype, pages.dtype):
        if dtype not in (jnp.bfloat16, jnp.float32):
            raise ValueError(f"TPU attention takes bfloat16 or float32, not {dtype}")


def _attend_block(
    runs: Runs,
    page_tables: jax.Ref,
    queries: jax.Ref,
    pages: jax.Ref,
    result: jax.Ref,
    buffers: jax.Ref,
    semaphores: jax.Ref,
    next_buffer: jax.Ref,
    softmax_state: list[jax.Ref],
    *,
    group: int,
    pages_per_slot: int,
    scale: float,
) -> None:
    block = pl.program_id(0)
    kv_heads, block_lines, _ = queries.shape
    prefill_lines = next(size for size in range(_PREFILL_TILE_LINES, 0, -TILE) if block_lines % size == 0)
    stream = _ContextStream(runs, page_tables, pages_per_slot, pages, buffers, semaphores, next_buffer)
    softmax = _OnlineSoftmax(*softmax_state)

    pl.when(block == 0)(stream.open)
    softmax.reset()

    @pl.loop(runs.block_bounds[block], runs.block_bounds[block + 1])
    def attend_run(run: jax.Array) -> None:
        start = runs.bounds[run] * group - block * block_lines
        end = runs.bounds[run + 1] * group - block * block_lines
        is_short = end - start <= max(group, 2 * TILE)

        @pl.loop(0, stream.block_count(run))
        def attend_context_block(context_block: jax.Array) -> None:
            context = stream.take(run, context_block)
            distance = context_block * stream.block_tokens - runs.positions[run]

            def attend_tiles(heads: slice | pl.Slice, tile_lines: int) -> None:
                @pl.loop(start // tile_lines, pl.cdiv(end, tile_lines))
                def attend_tile(tile: jax.Array) -> None:
                    lines = heads, aligned_slice(tile, tile_lines)
                    line = tile * tile_lines + lax.broadcasted_iota(jnp.int32, (1, tile_lines, 1), 1)
                    in_run = (start <= line) & (line < end)
                    # The first line that sees each position: comparing lines avoids a vector division.
                    ahead = distance + lax.broadcasted_iota(jnp.int32, (1, 1, stream.block_tokens), 2)
                    visible = jnp.maximum(ahead, 0) * group + start <= jnp.where(in_run, line, -1)
                    scores = _matmul("hld,hsd->hls", queries[lines], context[heads, :, :LANES])
                    scores = jnp.where(visible, scores * (scale * math.log2(math.e)), -jnp.inf)
                    softmax.add(lines, in_run, scores, context[heads, :, -LANES:].astype(queries.dtype))

            # A decode row, or one with a few drafts, fills little of a tile. It takes the smallest there is,
            # and all heads at once so that their short chains of work can overlap.
            @pl.when(is_short)
            def decode() -> None:
                attend_tiles(slice(None), TILE)

            @pl.when(~is_short)
            def prefill() -> None:
                pl.loop(0, kv_heads)(lambda head: attend_tiles(pl.ds(head, 1), prefill_lines))

    softmax.write_result(result)


@dataclass(frozen=True)
class _ContextStream:
    """The context of every run in turn, block by block, with the next block always on its way."""

    runs: Runs
    page_tables: jax.Ref
    pages_per_slot: int
    pages: jax.Ref
    buffers: jax.Ref  # [2, kv_heads, block_tokens, 2 * head_dim]
    semaphores: jax.Ref  # [2]
    next_buffer: jax.Ref  # [1]

    @property
    def block_tokens(self) -> int:
        return self.buffers.shape[2]

    def block_count(self, run: jax.Array) -> jax.Array:
        return pl.cdiv(self._length(run), self.block_tokens)

    def open(self) -> None:
        self.next_buffer[0] = 0
        self._prefetch(0, 0, 0)

    def take(self, run: jax.Array, block: jax.Array) -> jax.Ref:
        """Wait for a block, and return it with zeros past the context's end. Take blocks in order."""
        buffer = self.next_buffer[0]
        self.next_buffer[0] = 1 - buffer
        is_last = block + 1 == self.block_count(run)
        self._prefetch(jnp.where(is_last, run + 1, run), jnp.where(is_last, 0, block + 1), 1 - buffer)
        self._for_each_copy(run, block, buffer, lambda copy: copy.wait())
        context, used = self.buffers.at[buffer], self._length(run) - block * self.block_tokens

        # An unused position may hold NaN, which even a weight of zero would spread.
        @pl.loop(used // TILE, self.block_tokens // TILE)
        def clear_unused(index: jax.Array) -> None:
            tile = context.at[:, aligned_slice(index, TILE)]
            is_used = index * TILE + lax.broadcasted_iota(jnp.int32, tile.shape, 1) < used
            tile[...] = jnp.where(is_used, tile[...], 0)

        return context

    def _length(self, run: jax.Array | int) -> jax.Array:
        return self.runs.positions[run] + self.runs.bounds[run + 1] - self.runs.bounds[run]

    def _prefetch(self, run: jax.Array | int, block: jax.Array | int, buffer: jax.Array | int) -> None:
        @pl.when(run < self.runs.block_bounds[pl.num_programs(0)])
        def start_copies() -> None:
            self._for_each_copy(run, block, buffer, lambda copy: copy.start())

    def _for_each_copy(
        self,
        run: jax.Array | int,
        block: jax.Array | int,
        buffer: jax.Array | int,
        action: Callable[[Any], None],
    ) -> None:
        page_size = self.pages.shape[2]
        copy_tokens = math.gcd(page_size, self.block_tokens)  # a whole page, unless pages are very large
        copies_per_page = page_size // copy_tokens
        first_copy = block * (self.block_tokens // copy_tokens)
        tokens = jnp.minimum(self._length(run) - block * self.block_tokens, self.block_tokens)
        page_table = self.runs.slots[run] * self.pages_per_slot

        @pl.loop(0, pl.cdiv(tokens, copy_tokens))
        def copy(index: jax.Array) -> None:
            page = self.page_tables[page_table + lax.div(first_copy + index, copies_per_page)]
            part = lax.rem(first_copy + index, copies_per_page)
            source = self.pages.at[page, :, aligned_slice(part, copy_tokens)]
            target = self.buffers.at[buffer, :, aligned_slice(index, copy_tokens)]
            action(pltpu.make_async_copy(source, target, self.semaphores.at[buffer]))


@dataclass(frozen=True)
class _OnlineSoftmax:
    """A base-2 softmax for each line of a block. `peak` and `total` repeat their value in every lane."""

    peak: jax.Ref
    total: jax.Ref
    weighted: jax.Ref

    def reset(self) -> None:
        @pl.loop(0, self.peak.shape[0])
        def reset_head(head: jax.Array) -> None:
            zeros = jnp.zeros(self.peak.shape[1:], jnp.float32)
            # A finite start leaves a line unchanged when all of its scores are masked.
            self.peak[head] = zeros + jnp.finfo(jnp.float32).min
            self.total[head] = self.weighted[head] = zeros

    def add(self, lines: tuple[Any, ...], in_run: jax.Array, scores: jax.Array, values: jax.Array) -> None:
        old_peak, old_weighted = self.peak[lines], self.weighted[lines]
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp2(scores - jnp.tile(peak, scores.shape[-1] // LANES))
        decay = jnp.exp2(old_peak - peak)
        weighted = decay * old_weighted + _matmul("hls,hsd->hld", weights.astype(values.dtype), values)
        self.peak[lines] = peak
        self.total[lines] = decay * self.total[lines] + weights.sum(axis=-1, keepdims=True)
        # One request's overflowed values must not reach the requests that share its tile.
        self.weighted[lines] = jnp.where(in_run, weighted, old_weighted)

    def write_result(self, result: jax.Ref) -> None:
        @pl.loop(0, result.shape[0])
        def write_head(head: jax.Array) -> None:
            # The peak itself has weight 1, so only padding has a smaller total, and it comes out as zero.
            result[head] = (self.weighted[head] / jnp.maximum(self.total[head], 1)).astype(result.dtype)


def _matmul(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=jnp.float32
    )
