"""Ragged paged attention: prefill and decode rows in one call, with grouped query heads."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.attention import native, pallas, plain
from podline.kernels.attention.pages import Pages, PageShape, page_shape
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.fusion import rotate


def describe_page(
    kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike, backend: Backend
) -> PageShape:
    """One page of one layer: an array, or with 8-bit numbers a pytree of arrays, each [kv_heads, ...].

    A pool is the same with a leading axis of pages, and starts as zeros. What lies within one head's page
    is the backend's own affair.
    """
    if backend == Backend.NATIVE:
        return native.describe_page(kv_heads, page_size, head_dim, dtype)
    return page_shape(kv_heads, page_size, 2 * head_dim, dtype)


def attend(
    queries: jax.Array,
    keys: jax.Array | None,
    values: jax.Array | None,
    pages: Pages,
    rows: Rows,
    *,
    scale: float,
    backend: Backend,
    window: int | None = None,
) -> tuple[jax.Array, Pages]:
    """Store the new keys and values in `pages`, and attend causally over each row's sequence.

    queries       [tokens, heads, head_dim]
    keys, values  [tokens, kv_heads, head_dim], or None to store nothing and read what another layer stored
    pages         a pool of `describe_page`, updated in place when donated
    window        position p sees only p - window + 1 to p. Pages wholly before that may hold anything.

    Returns the result, shaped and typed like `queries` and zero for padding, and the pages. A row sees what
    the other rows of the same call store, since requests with a common prefix can share pages from their
    first step.
    """
    forms: dict[Backend, Callable[..., tuple[jax.Array, Pages]]] = {
        Backend.PLAIN: plain.attend,
        Backend.PALLAS: pallas.attend,
        Backend.NATIVE: native.attend,
    }
    return forms[backend](queries, keys, values, pages, rows, scale=scale, window=window)


def rotate_and_attend(
    projected: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    pages: Pages,
    rows: Rows,
    *,
    heads: int,
    scale: float,
    backend: Backend,
    window: int | None = None,
) -> tuple[jax.Array, Pages]:
    """`attend`, after RoPE on the queries and keys.

    projected  [tokens, heads + 2 * kv_heads, head_dim]: queries, keys and values, or only the queries
    rotation   cosines and sines, each [tokens, 1, head_dim / 2] in float32
    """
    if backend == Backend.NATIVE:
        return native.rotate_and_attend(
            projected, rotation, pages, rows, heads=heads, scale=scale, window=window
        )
    queries, keys, values = rotate(projected[:, :heads], *rotation), None, None
    if projected.shape[1] > heads:
        keys, values = jnp.split(projected[:, heads:], 2, axis=1)
        keys = rotate(keys, *rotation)
    return attend(queries, keys, values, pages, rows, scale=scale, backend=backend, window=window)
