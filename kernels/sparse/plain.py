"""Sparse attention in JAX alone. A TPU too reads picks here, where a row has few tokens and a long context.

Every loop runs to a bound read from `rows`, so the cost follows the real context and not the padded one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.plain import load_pages
from podline.kernels.attention.rows import Rows, locate_tokens
from podline.kernels.invariance import is_invariant

_SCORED_POSITIONS = 512
_RANKED_POSITIONS = 4096
_READING_TOKENS = 16
_READ_ENTRIES = 64

# Attention over some of the entries: its result, and the log of its softmax's total for each token and head.
Partial = tuple[jax.Array, jax.Array]


@partial(jax.jit, static_argnames="rate")
def score(queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows, rate: int = 1) -> jax.Array:
    """[tokens, at least the longest sequence]. Past a token's own position its scores are anything."""
    (tokens, _, key_dim), page_size = queries.shape, unpack(pages)[0].shape[2]
    block_pages = -(-_SCORED_POSITIONS // page_size)
    size, (row, position) = block_pages * page_size, locate_tokens(rows, tokens)
    position = jnp.maximum((position + 1) // rate - 1, 0)
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

    def score_block(token: jax.Array, block: jax.Array, scores: jax.Array) -> jax.Array:
        places = jnp.minimum(block * block_pages + jnp.arange(block_pages), position[token] // page_size)
        (keys,) = load_pages(pages, rows.page_tables[rows.slots[row[token]], places], key_dim // 2)
        products = jax.nn.relu(einsum("hd,sd->hs", queries[token].astype(jnp.float32), keys))
        return lax.dynamic_update_slice(
            scores, einsum("h,hs->s", weights[token], products)[None], (token, block * size)
        )

    def score_token(token: jax.Array, scores: jax.Array) -> jax.Array:
        return lax.fori_loop(0, position[token] // size + 1, partial(score_block, token), scores)

    blank = jnp.zeros((tokens, -(-rows.page_tables.shape[1] // block_pages) * size), jnp.float32)
    return lax.fori_loop(0, rows.bounds[rows.count[0]], score_token, blank)


@partial(jax.jit, static_argnames=("count", "rate", "block", "latest"))
def best(
    scores: jax.Array, rows: Rows, count: int, rate: int = 1, block: int = 1, latest: int = 0
) -> jax.Array:
    """The picks of `podline.kernels.sparse.pick`."""
    scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % block)))
    tokens, room, seen = len(scores), scores.shape[1] // block, entries_seen(rows, len(scores), rate)[:, None]
    size, blocks = min(room, -(-_RANKED_POSITIONS // block)), -(-seen // block)

    def merge(turn: jax.Array, kept: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = jnp.minimum(turn * size, room - size)
        own = jnp.nan_to_num(lax.dynamic_slice_in_dim(scores, first * block, size * block, axis=1))
        own = jnp.where(first * block + jnp.arange(size * block) < seen, own, -jnp.inf)
        context = first + jnp.arange(size)
        own = jnp.where(context < blocks - latest, own.reshape(tokens, size, block).max(axis=2), jnp.inf)
        is_new = (turn * size <= context) & (context < blocks)
        new = jnp.where(is_new, -own, jnp.inf), jnp.where(is_new, context, -1)
        costs, picks = lax.sort(tuple(map(jnp.hstack, zip(kept, new, strict=True))), is_stable=True)
        return costs[:, :count], picks[:, :count]

    nothing = jnp.full((tokens, count), jnp.inf, jnp.float32), jnp.full((tokens, count), -1, jnp.int32)
    return lax.fori_loop(0, -(-blocks.max() // size), merge, nothing)[1]


def entries_seen(rows: Rows, tokens: int, rate: int) -> jax.Array:
    """By each token: those that it or an earlier one has made whole. Padding sees none."""
    row, position = locate_tokens(rows, tokens)
    return jnp.where(row < rows.count, (position + 1) // rate, 0)


@partial(jax.jit, static_argnames=("scale", "latent_dim", "rate", "window"))
def read_entries(
    queries: jax.Array,
    pages: Pages,
    rows: Rows,
    picks: jax.Array | None = None,
    *,
    scale: float,
    latent_dim: int,
    rate: int = 1,
    window: int | None = None,
    wanted: jax.Array | None = None,
) -> Partial:
    """Latent attention over each token's `picks`, its `window`, or all that it sees. No other is read.

    A token that isn't `wanted` may be skipped.
    """
    tokens, size = len(queries), min(len(queries), _READING_TOKENS)
    if is_invariant.value:  # Every token then meets the same shapes.
        size = 1
    slots, seen = rows.slots[locate_tokens(rows, tokens)[0]], entries_seen(rows, tokens, rate)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def attend_block(block: jax.Array, results: Partial) -> Partial:
        first = jnp.minimum(block * size, tokens - size)
        own = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)

        def attend_to(places: jax.Array, readers: int = size) -> Partial:
            """With one reader, the block's tokens are of one row and share what is gathered."""
            is_read = (places >= 0) & (places < own(seen)[:, None])
            exists = is_read.reshape(readers, -1, is_read.shape[1]).any(axis=1)
            read = look_up(pages, rows, own(slots)[:readers], jnp.where(exists, places, 0), latent_dim)
            read = jnp.where(exists[..., None], read, 0).astype(queries.dtype)
            scores, where = einsum("thd,tsd->ths", own(queries), read) * scale, is_read[:, None]
            chances = jax.nn.softmax(scores, where=where).astype(queries.dtype)
            mixed = einsum("ths,tsd->thd", chances, read[..., :latent_dim])
            return mixed, jax.nn.logsumexp(scores, axis=2, where=where)

        def take_in(turn: jax.Array, so_far: Partial) -> Partial:
            attend = partial(attend_to, turn * _READ_ENTRIES + jnp.arange(_READ_ENTRIES)[None])
            return join(so_far, lax.cond((own(slots) == slots[first]).all(), partial(attend, 1), attend))

        if picks is not None:
            new = attend_to(own(picks))
        elif window:
            new = attend_to(own(seen)[:, None] - window + jnp.arange(window))
        else:
            new = lax.fori_loop(0, -(-own(seen).max() // _READ_ENTRIES), take_in, nothing(size, jnp.float32))
        update = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return update(results[0], new[0].astype(queries.dtype)), update(results[1], new[1])

    def nothing(count: int, dtype: DTypeLike) -> Partial:
        shape = count, queries.shape[1]
        return jnp.zeros((*shape, latent_dim), dtype), jnp.full(shape, -jnp.inf, jnp.float32)

    is_due = jnp.arange(tokens) < rows.bounds[rows.count[0]]
    is_due = jnp.pad(is_due if wanted is None else is_due & wanted, (0, -tokens % size))
    due = is_due.reshape(-1, size).any(axis=1).cumsum()
    return lax.fori_loop(
        0,
        due[-1],
        lambda turn, results: attend_block((due <= turn).sum(), results),
        nothing(tokens, queries.dtype),
    )


def join(one: Partial, other: Partial) -> Partial:
    """As if one softmax had gone over the entries of both."""
    total = jnp.logaddexp(one[1], other[1])
    first, second = (jnp.where(own > -jnp.inf, jnp.exp(own - total), 0)[..., None] for _, own in (one, other))
    return one[0] * first + other[0] * second, total


def look_up(pages: Pages, rows: Rows, slots: jax.Array, places: jax.Array, first_width: int) -> jax.Array:
    """Each slot's entries at its places. They are whole lines of a table, which a TPU is built to gather."""
    entries, scales = unpack(pages)
    *_, page_size, width = entries.shape
    page, offset = rows.page_tables[slots[:, None], places // page_size], places % page_size
    found = entries.reshape(-1, width)[page * page_size + offset].view(pages.dtype)
    if scales is None:
        return found
    first, second = (scales[page, 0, part, offset, None] for part in (0, 1))
    return found.astype(jnp.float32) * jnp.where(jnp.arange(width) < first_width, first, second)
