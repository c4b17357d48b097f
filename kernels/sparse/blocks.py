"""Attention with grouped heads over the blocks of positions that an indexer has picked for each KV head.

A token's blocks, in their order, are a short sequence that ends with the token. So each token and KV head
becomes a decode row with a page table of its own, and every form of ordinary attention can read it.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention import attend
from podline.kernels.attention.pages import Pages, ScaledPages, folds_of, unpack
from podline.kernels.attention.rows import Rows, locate_tokens
from podline.kernels.backend import Backend

_TABLE_ENTRIES = 1 << 16  # in one call, since a TPU holds them in its scalar memory


def attend_blocks(
    queries: jax.Array,
    picks: jax.Array,
    pages: Pages,
    rows: Rows,
    *,
    block: int,
    scale: float,
    backend: Backend,
) -> jax.Array:
    """`picks` is [tokens, kv_heads, count], with -1 for none. Each token must have picked a block."""
    (tokens, _, head_dim), (_, kv_heads, count) = queries.shape, picks.shape
    page_size, (row, position) = unpack(pages)[0].shape[2], locate_tokens(rows, tokens)
    piece, taken = math.gcd(page_size, block), (picks >= 0).sum(axis=2)
    lengths = (taken - 1) * block + jnp.minimum(position[:, None] + 1 - picks.max(axis=2) * block, block)
    in_order = jnp.sort(jnp.where(picks < 0, picks.max(axis=2, keepdims=True), picks), axis=2)
    starts = (in_order[..., None] * block + jnp.arange(0, block, piece)).reshape(tokens, kv_heads, -1)
    page = rows.page_tables[rows.slots[row][:, None, None], starts // page_size]
    tables = (page * kv_heads + jnp.arange(kv_heads)[:, None]) * (
        page_size // piece
    ) + starts % page_size // piece

    pieces, live = _in_pieces(pages, head_dim, piece, backend), rows.bounds[rows.count[0]] * kv_heads
    size = min(tokens * kv_heads, max(_TABLE_ENTRIES // (count * block // piece), 1))
    lines = queries.reshape(tokens * kv_heads, -1, head_dim)

    def attend_some(turn: jax.Array, result: jax.Array) -> jax.Array:
        first = jnp.minimum(turn * size, len(lines) - size)
        own, own_lengths, own_tables = (
            lax.dynamic_slice_in_dim(each, first, size)
            for each in (lines, lengths.ravel(), tables.reshape(len(lines), -1))
        )
        used, each = (live - first).clip(0, size), jnp.arange(size + 1)
        alone = Rows(
            used[None], jnp.minimum(each, used), own_lengths * (each[:-1] < used), each[:-1], own_tables
        )
        mixed, _ = attend(own, None, None, pieces, alone, scale=scale, backend=backend)
        return lax.dynamic_update_slice_in_dim(result, mixed, first, axis=0)

    return lax.fori_loop(0, -(-live // size), attend_some, jnp.zeros_like(lines)).reshape(queries.shape)


def _in_pieces(pages: Pages, head_dim: int, piece: int, backend: Backend) -> Pages:
    """With each `piece` positions of each head as a page. No entry moves."""
    entries, scales = unpack(pages)
    assert folds_of(pages, head_dim)[1] == 1, "a piece of a folded head doesn't lie in one place"
    entries = entries.reshape(-1, 1, piece, entries.shape[3])
    if scales is None:
        return entries
    if backend != Backend.NATIVE:  # There, a page has all of its keys' scales before its values'.
        scales = scales.reshape(*scales.shape[:3], -1, piece).swapaxes(2, 3)
    return ScaledPages(entries, scales.reshape(-1, 1, 2, piece), pages.dtype)
