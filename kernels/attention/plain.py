"""Ragged paged attention in JAX alone: the oracle for the other forms, and the fallback on any device.

Every loop runs to a bound read from `rows`, so the cost follows the real context and not the padded one.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention.pages import Pages, ScaledPages, encode, unpack
from podline.kernels.attention.rows import Rows, locate_tokens

_PREFILL_BLOCK_TOKENS = 64
_CONTEXT_BLOCK_TOKENS = 128


def attend(
    queries: jax.Array,
    keys: jax.Array | None,
    values: jax.Array | None,
    pages: Pages,
    rows: Rows,
    **options: Any,
) -> tuple[jax.Array, Pages]:
    """See `podline.kernels.attention.attend`."""
    if keys is not None:
        pages = store(keys, values, pages, rows)
    return read(queries, pages, rows, **options), pages


@jax.jit
def store(first: jax.Array, second: jax.Array, pages: Pages, rows: Rows) -> Pages:
    """Write the two parts of each token's entry to its place in `pages`. Padding writes nothing."""
    entries, scales = unpack(pages)
    pool_size, kv_heads, page_size, _ = entries.shape
    row, position = locate_tokens(rows, len(first))
    page = rows.page_tables[rows.slots[row], position // page_size]
    page = jnp.where(row < rows.count, page, pool_size)
    new_entries, new_scales = encode(first, second, pages.dtype)
    # Indexing the heads too keeps the indexed axes in front, where XLA needs no transposed copy of the pool.
    page, head, offset = page[:, None], jnp.arange(kv_heads), position[:, None] % page_size
    entries = entries.at[page, head, offset].set(new_entries, mode="drop")
    if scales is None:
        return entries
    places = page[..., None], head[:, None], jnp.arange(2), offset[..., None]
    return ScaledPages(entries, scales.at[places].set(new_scales, mode="drop"), pages.dtype)


@partial(jax.jit, static_argnames=("scale", "cap", "window", "chunked", "latent_dim", "folds"))
def read(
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
    latent_dim: int | None = None,
    folds: int = 1,
) -> jax.Array:
    """Attend over what `pages` hold. With `latent_dim`, a key is a whole entry and a value its first part.

    Each `folds` KV heads in a row are parts of one, so their queries' scores are added up.
    """
    tokens = len(queries)
    prefill_block = min(tokens, _PREFILL_BLOCK_TOKENS)
    # A row's last block may reach past the last token, and a slice that doesn't fit would be shifted.
    queries = jnp.pad(queries, ((0, prefill_block - 1), (0, 0), (0, 0)))
    ahead = jnp.zeros(len(queries), jnp.int32).at[:tokens].set(0 if ahead is None else ahead)

    def attend_row(row: jax.Array, result: jax.Array) -> jax.Array:
        start, end = rows.bounds[row], rows.bounds[row + 1]
        page_table = rows.page_tables[rows.slots[row]]

        def attend_block(size: int, block: jax.Array, result: jax.Array) -> jax.Array:
            first = start + block * size
            token = first + jnp.arange(size)
            positions = jnp.minimum(token - end, -1) + rows.lengths[row]
            latest = jnp.minimum(positions + ahead[token], rows.lengths[row] - 1)
            block_queries = lax.dynamic_slice_in_dim(queries, first, size)
            earliest = jnp.zeros_like(positions)
            if window:
                earliest = positions // window * window if chunked else jnp.maximum(positions - window + 1, 0)
            options = scale, cap, sinks, latent_dim, folds
            attended = _attend_sequence(block_queries, earliest, latest, pages, page_table, *options)
            # Zeros past the row's end are right for padding, and a later row overwrites them otherwise.
            attended = jnp.where((token < end)[:, None, None], attended, 0)
            return lax.dynamic_update_slice_in_dim(result, attended, first, axis=0)

        is_decode = end - start == 1
        result = lax.fori_loop(0, is_decode.astype(jnp.int32), partial(attend_block, 1), result)
        if prefill_block == 1:
            return result
        blocks = jnp.where(is_decode, 0, -((start - end) // prefill_block))
        return lax.fori_loop(0, blocks, partial(attend_block, prefill_block), result)

    zeros = jnp.zeros_like(queries[..., :latent_dim])
    return lax.fori_loop(0, rows.count[0], attend_row, zeros)[:tokens]


def _attend_sequence(
    queries: jax.Array,
    earliest: jax.Array,
    latest: jax.Array,
    pages: Pages,
    page_table: jax.Array,
    scale: float,
    cap: float | None,
    sinks: jax.Array | None,
    latent_dim: int | None,
    folds: int,
) -> jax.Array:
    """With an online softmax. Each query sees its sequence from `earliest` to `latest`, which ascend."""
    tokens, heads, key_dim = queries.shape
    _, kv_heads, page_size, _ = unpack(pages)[0].shape
    block_pages = min(len(page_table), max(1, _CONTEXT_BLOCK_TOKENS // page_size))
    block_tokens = block_pages * page_size
    first_page, last_page = earliest[0] // page_size, latest[-1] // page_size
    grouped = queries.astype(jnp.float32).reshape(tokens, kv_heads, -1, key_dim).swapaxes(0, 1) * scale
    value_part = slice(latent_dim) if latent_dim else slice(key_dim, None)
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

    def accumulate(block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = state
        page = first_page + block * block_pages
        page_ids = page_table[jnp.minimum(page + jnp.arange(block_pages), last_page)]
        entries = load_pages(pages, page_ids, latent_dim or key_dim)
        context = page * page_size + jnp.arange(block_tokens)
        visible = (earliest[:, None] <= context) & (context <= latest[:, None])
        # An unused position may hold NaN, which even a weight of zero would spread.
        entries = jnp.where(((earliest[0] <= context) & (context <= latest[-1]))[:, None], entries, 0)
        scores = einsum("htgd,hsd->htgs", grouped, entries[..., :key_dim])
        scores = scores.reshape(-1, folds, *scores.shape[1:]).sum(axis=1).repeat(folds, axis=0)
        scores = jnp.where(visible[:, None], cap * jnp.tanh(scores / cap) if cap else scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        weighted = decay * weighted + einsum("htgs,hsd->htgd", weights, entries[..., value_part])
        return new_peak, total, weighted

    column = grouped[..., :1]
    # A finite peak leaves a query unchanged by a block that lies before its window.
    peak, total = jnp.full_like(column, jnp.finfo(jnp.float32).min), jnp.zeros_like(column)
    if sinks is not None:
        peak, total = jnp.broadcast_to(sinks.reshape(kv_heads, 1, -1, 1), column.shape), total + 1
    start = peak, total, jnp.zeros_like(grouped[..., :latent_dim])
    _, total, weighted = lax.fori_loop(0, (last_page - first_page) // block_pages + 1, accumulate, start)
    return (weighted / total).swapaxes(0, 1).reshape(tokens, heads, -1).astype(queries.dtype)


def load_pages(pages: Pages, page_ids: jax.Array, first_width: int) -> jax.Array:
    """The entries of some pages in float32, as [kv_heads, positions, width]."""
    entries, scales = unpack(pages)
    _, kv_heads, _, width = entries.shape
    loaded = entries[page_ids].view(pages.dtype).astype(jnp.float32)
    if scales is not None:
        first, second = jnp.unstack(scales[page_ids][..., None], axis=2)
        loaded *= jnp.where(jnp.arange(width) < first_width, first, second)
    return loaded.swapaxes(0, 1).reshape(kv_heads, -1, width)
