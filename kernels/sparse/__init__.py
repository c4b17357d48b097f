"""Sparse attention. An indexer scores a token's whole context by small keys, and picks the best positions.
Latent attention then reads only those.

A key is stored like an entry of one head, with its two halves as the entry's parts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.attention import native
from podline.kernels.attention import pallas as dense_pallas
from podline.kernels.attention import plain as dense_plain
from podline.kernels.attention.latent import stored_width, widen
from podline.kernels.attention.pages import Pages, PageShape, page_shape, unpack
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.invariance import is_invariant
from podline.kernels.sparse import pallas, pallas_masked, plain
from podline.kernels.sparse.pallas_top_k import Choice


class IndexedPages(NamedTuple):
    """Two pools, whose pages have the same ids."""

    latents: Any
    keys: Any


def describe_key_page(page_size: int, key_dim: int, dtype: DTypeLike, backend: Backend) -> PageShape:
    return page_shape(1, page_size, stored_width(key_dim, backend), dtype)


def store_keys(keys: jax.Array, pages: Pages, rows: Rows, backend: Backend) -> Pages:
    """`keys` is [tokens, key_dim]."""
    halves = jnp.split(widen(keys[:, None], backend), 2, axis=2)
    return (dense_pallas if suits_pallas(pages, backend) else dense_plain).store(*halves, pages, rows)


def pick(
    queries: jax.Array,
    weights: jax.Array,
    pages: Pages,
    rows: Rows,
    *,
    count: int,
    backend: Backend,
    rate: int = 1,
    block: int = 1,
    latest: int = 0,
) -> jax.Array:
    """For each token, the `count` best of the positions up to its own.

    queries  [tokens, heads, key_dim]
    weights  [tokens, heads], float32. A position's score is the weighted sum of relu(query . key).
    rate     tokens for each key. A position is then that of a key, and a token sees those that are whole.
    block    positions that are picked together, by their best score. Picks are then numbers of blocks.
    latest   blocks that are picked whatever their scores

    Returns [tokens, count] in any order. A token with fewer positions has -1 after them.
    Of two positions with one score, the earlier is picked.
    """
    queries = widen(queries, backend)
    if backend == Backend.NATIVE:
        return native.pick(queries, weights, pages, rows, count, rate=rate, block=block, latest=latest)
    if suits_pallas(pages, backend) and pallas.takes_block(block):
        return pallas.pick(queries, weights, pages, rows, Choice(count, block, latest), rate)
    return plain.best(plain.score(queries, weights, pages, rows, rate), rows, count, rate, block, latest)


def reader_of(picks: jax.Array, backend: Backend) -> Callable[..., jax.Array]:
    """The `read` with which `attend_latent` reads only these positions."""
    return lambda queries, pages, rows, **options: read_entries(
        queries, pages, rows, picks, backend=backend, **options
    )[0]


def read_entries(
    queries: jax.Array,
    pages: Pages,
    rows: Rows,
    picks: jax.Array | None = None,
    *,
    backend: Backend,
    **options: Any,
) -> plain.Partial:
    """See `podline.kernels.sparse.plain.read_entries`."""
    # Whether a row goes behind a mask depends on how many tokens it has in the step.
    if picks is not None and suits_pallas(pages, backend) and not is_invariant.value:
        return pallas_masked.read_entries(queries, pages, rows, picks, **options)
    return (native if backend == Backend.NATIVE else plain).read_entries(
        queries, pages, rows, picks, **options
    )


def suits_pallas(pages: Pages, backend: Backend) -> bool:
    """A page of compressed entries may have too few for a kernel to copy."""
    entries = unpack(pages)[0].shape[2]
    return backend == Backend.PALLAS and entries % dense_pallas.page_size_multiple(pages.dtype) == 0
