"""Sparse attention. An indexer scores a token's whole context by small keys, and picks the best positions.
Latent attention then reads only those.

A key is stored like an entry of one head, with its two halves as the entry's parts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.attention import native
from podline.kernels.attention import pallas as dense_pallas
from podline.kernels.attention import plain as dense_plain
from podline.kernels.attention.latent import stored_width, widen
from podline.kernels.attention.pages import Pages, PageShape, page_shape
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.sparse import pallas, plain


class IndexedPages(NamedTuple):
    """Two pools, whose pages have the same ids."""

    latents: Any
    keys: Any


def describe_key_page(page_size: int, key_dim: int, dtype: DTypeLike, backend: Backend) -> PageShape:
    return page_shape(1, page_size, stored_width(key_dim, backend), dtype)


def pick_positions(
    queries: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    pages: Pages,
    rows: Rows,
    *,
    count: int,
    backend: Backend,
) -> tuple[jax.Array, Pages]:
    """Store the new keys in `pages`, and pick for each token the `count` best positions up to its own.

    queries  [tokens, heads, key_dim]
    weights  [tokens, heads], float32. A position's score is the weighted sum of relu(query . key).
    keys     [tokens, key_dim]

    Returns [tokens, count] in any order, and the pages. A token with fewer positions has -1 after them.
    Of two positions with one score, the earlier is picked.
    """
    queries, halves = widen(queries, backend), jnp.split(widen(keys[:, None], backend), 2, axis=2)
    pages = (dense_pallas if backend == Backend.PALLAS else dense_plain).store(*halves, pages, rows)
    if backend == Backend.NATIVE:
        return native.pick(queries, weights, pages, rows, count), pages
    score = pallas.score if backend == Backend.PALLAS else plain.score
    return plain.best(score(queries, weights, pages, rows), rows, count), pages


def reader_of(picks: jax.Array, backend: Backend) -> Callable[..., jax.Array]:
    """The `read` with which `attend_latent` reads only these positions."""
    return partial(native.read_latent if backend == Backend.NATIVE else plain.read_picked, picks=picks)
