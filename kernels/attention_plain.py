"""Ragged paged attention in JAX alone: the oracle for the other forms, and the fallback on any device.

A position's key is `pages[page, head, offset, :head_dim]`, and its value is the other half.
Every loop runs to a bound read from `rows`, so the cost follows the real context and not the padded one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.rows import Rows

_PREFILL_BLOCK_TOKENS = 64
_CONTEXT_BLOCK_TOKENS = 128


@partial(jax.jit, static_argnames="scale")
def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, rows: Rows, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.attention.attend`."""
    pages = _store(keys, values, pages, rows)
    tokens = len(queries)
    prefill_block = min(tokens, _PREFILL_BLOCK_TOKENS)
    # A row's last block may reach past the last token, and a slice that doesn't fit would be shifted.
    queries = jnp.pad(queries, ((0, prefill_block - 1), (0, 0), (0, 0)))

    def attend_row(row: jax.Array, result: jax.Array) -> jax.Array:
        start, end = rows.bounds[row], rows.bounds[row + 1]
        page_table = rows.page_tables[rows.slots[row]]

        def attend_block(size: int, block: jax.Array, result: jax.Array) -> jax.Array:
            first = start + block * size
            token = first + jnp.arange(size)
            positions = jnp.minimum(token - end, -1) + rows.lengths[row]
            block_queries = lax.dynamic_slice_in_dim(queries, first, size)
            attended = _attend_sequence(block_queries, positions, pages, page_table, scale)
            # Zeros past the row's end are right for padding, and a later row overwrites them otherwise.
            attended = jnp.where((token < end)[:, None, None], attended, 0)
            return lax.dynamic_update_slice_in_dim(result, attended, first, axis=0)

        is_decode = end - start == 1
        result = lax.fori_loop(0, is_decode.astype(jnp.int32), partial(attend_block, 1), result)
        if prefill_block == 1:
            return result
        blocks = jnp.where(is_decode, 0, -((start - end) // prefill_block))
        return lax.fori_loop(0, blocks, partial(attend_block, prefill_block), result)

    return lax.fori_loop(0, rows.count[0], attend_row, jnp.zeros_like(queries))[:tokens], pages


def locate_tokens(rows: Rows, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each token's row, and its position in that row's sequence. The row of padding is `rows.count`."""
    token = jnp.arange(tokens)
    is_live = jnp.arange(len(rows.lengths)) < rows.count
    row = jnp.sum(is_live & (rows.bounds[1:] <= token[:, None]), axis=1)
    return row, rows.lengths[row] - (rows.bounds[row + 1] - token)


def _store(keys: jax.Array, values: jax.Array, pages: jax.Array, rows: Rows) -> jax.Array:
    """Write each token's key and value to its place in `pages`. Padding writes nothing."""
    pool_size, kv_heads, page_size, _ = pages.shape
    row, position = locate_tokens(rows, len(keys))
    page = rows.page_tables[rows.slots[row], position // page_size]
    page = jnp.where(row < rows.count, page, pool_size)
    entries = jnp.concatenate([keys, values], axis=-1).astype(pages.dtype)
    # Indexing the heads too keeps the indexed axes in front, where XLA needs no transposed copy of the pool.
    places = page[:, None], jnp.arange(kv_heads), position[:, None] % page_size
    return pages.at[places].set(entries, mode="drop")


def _attend_sequence(
    queries: jax.Array, positions: jax.Array, pages: jax.Array, page_table: jax.Array, scale: float
) -> jax.Array:
    """Attend from queries at ascending `positions` of one sequence, with an online softmax."""
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = pages.shape
    block_pages = min(len(page_table), max(1, _CONTEXT_BLOCK_TOKENS // page_size))
    block_tokens = block_pages * page_size
    last_position = positions[-1]
    grouped = queries.astype(jnp.float32).reshape(tokens, kv_heads, -1, head_dim).swapaxes(0, 1) * scale
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

    def accumulate(block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = state
        page_indices = jnp.minimum(block * block_pages + jnp.arange(block_pages), last_position // page_size)
        entries = pages[page_table[page_indices]].swapaxes(0, 1).reshape(kv_heads, block_tokens, -1)
        context = block * block_tokens + jnp.arange(block_tokens)
        # An unused position may hold NaN, which even a weight of zero would spread.
        entries = jnp.where((context <= last_position)[:, None], entries.astype(jnp.float32), 0)
        scores = einsum("htgd,hsd->htgs", grouped, entries[..., :head_dim])
        scores = jnp.where(context <= positions[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        weighted = decay * weighted + einsum("htgs,hsd->htgd", weights, entries[..., head_dim:])
        return new_peak, total, weighted

    column = grouped[..., :1]
    start = jnp.full_like(column, -jnp.inf), jnp.zeros_like(column), jnp.zeros_like(grouped)
    _, total, weighted = lax.fori_loop(0, last_position // block_tokens + 1, accumulate, start)
    return (weighted / total).swapaxes(0, 1).reshape(tokens, heads, head_dim).astype(queries.dtype)
