"""Attention over a window of the latest tokens, and over compressed entries that stand for all earlier ones.

Every entry is one vector, which is the key and the value of all heads. A compressed one is a weighted mean of
`rate` tokens' candidates, which wait in a window of their own until the last of them has come.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention import pallas as dense_pallas
from podline.kernels.attention import plain as dense_plain
from podline.kernels.attention.latent import widen
from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows, locate_tokens
from podline.kernels.backend import Backend
from podline.kernels.invariance import is_invariant
from podline.kernels.sparse import plain, read_entries, suits_pallas

_ENTRIES_AT_ONCE = 8


class Compressed(NamedTuple):
    pages: Pages
    rows: Rows  # of tokens
    rate: int
    picks: jax.Array | None = None  # [tokens, picks]: the only entries that each token reads


def store_vectors(vectors: jax.Array, pages: Pages, rows: Rows, backend: Backend) -> Pages:
    """`vectors` is [tokens, width]. Their pages are those of latents that have no RoPE key."""
    whole, form = (
        widen(vectors[:, None], backend),
        dense_pallas if suits_pallas(pages, backend) else dense_plain,
    )
    return form.store(whole, whole[..., :0], pages, rows)


def new_entries(rows: Rows, rate: int) -> Rows:
    """The same rows, with the entries that their tokens complete in the place of those tokens."""
    lengths = rows.lengths // rate
    counts = lengths - (rows.lengths - jnp.diff(rows.bounds)) // rate
    return rows._replace(bounds=jnp.pad(jnp.cumsum(counts), (1, 0)), lengths=lengths)


def compress(waiting: Pages, rows: Rows, biases: jax.Array, tokens: int, overlaps: bool) -> jax.Array:
    """The `new_entries`, in float32. Each number is a softmax's mean over its tokens' candidates.

    waiting  for each token, its candidates and then their scores
    biases   [rate, candidates], which are added to the scores of each token of an entry

    With `overlaps`, the first half of a token's candidates is for the next entry, and the rest for its own.
    """
    (rate, width), entries = biases.shape, new_entries(rows, len(biases))
    span, room = rate * (1 + overlaps), min(tokens, tokens // rate + len(rows.lengths))
    (row, entry), size = (
        locate_tokens(entries, room),
        1 if is_invariant.value else min(room, _ENTRIES_AT_ONCE),
    )

    def halves(lines: jax.Array) -> jax.Array:
        if not overlaps:
            return lines
        return jnp.concatenate([lines[:, :rate, : width // 2], lines[:, rate:, width // 2 :]], axis=1)

    def fill(turn: jax.Array, result: jax.Array) -> jax.Array:
        own = jnp.minimum(turn * size, room - size) + jnp.arange(size)
        positions = (entry[own, None] + 1) * rate - span + jnp.arange(span)
        exists = ((positions >= 0) & (row[own, None] < rows.count))[..., None]
        lines = plain.look_up(waiting, rows, rows.slots[row[own]], jnp.maximum(positions, 0), width)
        lines = jnp.where(exists, lines, 0).astype(jnp.float32)
        scores = halves(lines[..., width : 2 * width] + jnp.tile(biases, (1 + overlaps, 1)))
        means = (jax.nn.softmax(scores, axis=1, where=exists) * halves(lines[..., :width])).sum(axis=1)
        return lax.dynamic_update_slice_in_dim(result, means, own[0], axis=0)

    blank = jnp.zeros((room, width // (1 + overlaps)), jnp.float32)
    return lax.fori_loop(0, -(-entries.bounds[rows.count[0]] // size), fill, blank)


def attend_compressed(
    queries: jax.Array,
    pages: Pages,
    rows: Rows,
    compressed: Compressed | None,
    sinks: jax.Array,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
) -> jax.Array:
    """One softmax over the `window` of `pages`, the compressed entries and each head's sink.

    `queries` is [tokens, heads, width]. The result has that shape, and is in float32.
    """
    wide = widen(queries, backend)
    read = partial(read_entries, backend=backend)
    read_window = dense_pallas.read_in_part if backend == Backend.PALLAS else read
    whole = read_window(wide, pages, rows, scale=scale, latent_dim=wide.shape[2], window=window)
    if compressed:
        pages, rows, rate, picks = compressed
        whole = plain.join(
            whole, read(wide, pages, rows, picks, scale=scale, latent_dim=wide.shape[2], rate=rate)
        )
    result, log_totals = whole
    return result[..., : queries.shape[2]] * jax.nn.sigmoid(log_totals - sinks)[..., None]
