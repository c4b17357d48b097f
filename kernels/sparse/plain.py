"""Sparse attention in JAX alone. A TPU's kernels can't copy single positions, so it too reads picks here.

Every loop runs to a bound read from `rows`, so the cost follows the real context and not the padded one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.plain import load_pages
from podline.kernels.attention.rows import Rows, locate_tokens

_SCORED_POSITIONS = 512
_RANKED_POSITIONS = 4096
_READING_TOKENS = 16


@jax.jit
def score(queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows) -> jax.Array:
    """[tokens, at least the longest sequence]. Past a token's own position its scores are anything."""
    (tokens, _, key_dim), page_size = queries.shape, unpack(pages)[0].shape[2]
    block_pages = -(-_SCORED_POSITIONS // page_size)
    size, (row, position) = block_pages * page_size, locate_tokens(rows, tokens)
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


@partial(jax.jit, static_argnames="count")
def best(scores: jax.Array, rows: Rows, count: int) -> jax.Array:
    """The picks of `podline.kernels.sparse.pick_positions`."""
    (tokens, room), (row, position) = scores.shape, locate_tokens(rows, len(scores))
    size, seen = min(room, _RANKED_POSITIONS), jnp.where(row < rows.count, position + 1, 0)

    def merge(block: jax.Array, kept: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = jnp.minimum(block * size, room - size)
        context = first + jnp.arange(size)
        is_new = (block * size <= context) & (context < seen[:, None])
        own = jnp.nan_to_num(lax.dynamic_slice_in_dim(scores, first, size, axis=1))
        new = jnp.where(is_new, -own, jnp.inf), jnp.where(is_new, context, -1)
        costs, picks = lax.sort(tuple(map(jnp.hstack, zip(kept, new, strict=True))), is_stable=True)
        return costs[:, :count], picks[:, :count]

    nothing = jnp.full((tokens, count), jnp.inf, jnp.float32), jnp.full((tokens, count), -1, jnp.int32)
    return lax.fori_loop(0, -(-seen.max() // size), merge, nothing)[1]


@partial(jax.jit, static_argnames=("scale", "latent_dim"))
def read_picked(
    queries: jax.Array, pages: Pages, rows: Rows, picks: jax.Array, *, scale: float, latent_dim: int
) -> jax.Array:
    """Latent attention over each token's `picks`. No other entry is read."""
    (entries, scales), tokens = unpack(pages), len(queries)
    page_size, size = entries.shape[2], min(tokens, _READING_TOKENS)
    slots, live = rows.slots[locate_tokens(rows, tokens)[0]], rows.bounds[rows.count[0]]
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def attend_block(block: jax.Array, result: jax.Array) -> jax.Array:
        first = jnp.minimum(block * size, tokens - size)
        own = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        is_picked, positions = own(picks) >= 0, jnp.maximum(own(picks), 0)
        page, offset = rows.page_tables[own(slots)[:, None], positions // page_size], positions % page_size
        picked = _gather(entries, page, offset).view(pages.dtype).astype(queries.dtype)
        if scales is not None:
            latent, rope = (scales[page, 0, part, offset, None] for part in (0, 1))
            picked = (picked * jnp.where(jnp.arange(picked.shape[2]) < latent_dim, latent, rope)).astype(
                picked.dtype
            )
        scores = einsum("thd,tsd->ths", own(queries), picked) * scale
        chances = jax.nn.softmax(scores, where=is_picked[:, None]).astype(queries.dtype)
        mixed = einsum("ths,tsd->thd", chances, picked[..., :latent_dim]).astype(queries.dtype)
        mixed = jnp.where((first + jnp.arange(size) < live)[:, None, None], mixed, 0)
        return lax.dynamic_update_slice_in_dim(result, mixed, first, axis=0)

    return lax.fori_loop(0, -(-live // size), attend_block, jnp.zeros_like(queries[..., :latent_dim]))


def _gather(entries: jax.Array, page: jax.Array, offset: jax.Array) -> jax.Array:
    """As whole lines of a table, which is the kind of gather that a TPU is built for."""
    return entries.reshape(-1, entries.shape[3])[page * entries.shape[2] + offset]
