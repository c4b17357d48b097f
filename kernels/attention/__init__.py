"""Ragged paged attention: prefill and decode rows in one call, with grouped query heads."""

from typing import Required, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.attention import native, pallas, plain
from podline.kernels.attention.pages import Pages, PageShape, folds_of, page_shape
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.fusion import rotate


class Options(TypedDict, total=False):
    """What every form of attention takes."""

    scale: Required[float]
    cap: float | None  # A score s becomes cap * tanh(s / cap).
    window: int | None  # Position p sees only p - window + 1 to p. Pages wholly before may hold anything.
    chunked: bool  # It sees only back to the last multiple of `window`, which is then a power of two.
    sinks: jax.Array | None  # [heads], float32: one more score in each softmax, which has no value
    # [tokens], int32: how many of its row's later tokens each sees too. No token sees further than the next.
    ahead: jax.Array | None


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
    backend: Backend,
    **options: Unpack[Options],
) -> tuple[jax.Array, Pages]:
    """Store the new keys and values in `pages`, and attend causally over each row's sequence.

    queries       [tokens, heads, head_dim]
    keys, values  [tokens, kv_heads, head_dim], or None to store nothing and read what another layer stored
    pages         a pool of `describe_page`, updated in place when donated. Its heads may be narrower than
                  the keys, and each key and value is then *folded* into several.

    Returns the result, shaped and typed like `queries` and zero for padding, and the pages. A row sees what
    the other rows of the same call store, since requests with a common prefix can share pages from their
    first step.
    """
    if backend == Backend.NATIVE:
        projected = queries if keys is None or values is None else jnp.concatenate([queries, keys, values], 1)
        return native.rotate_and_attend(projected, None, pages, rows, heads=queries.shape[1], **options)
    (tokens, heads, head_dim), (kv_heads, folds) = queries.shape, folds_of(pages, queries.shape[2])
    group, narrow = heads // kv_heads, head_dim // folds
    queries = queries.reshape(tokens, kv_heads, group, folds, narrow).swapaxes(2, 3)
    keys, values = (None if part is None else part.reshape(tokens, -1, narrow) for part in (keys, values))
    if (sinks := options.get("sinks")) is not None:
        options["sinks"] = sinks.reshape(kv_heads, group).repeat(folds, axis=0).ravel()
    result, pages = (pallas if backend == Backend.PALLAS else plain).attend(
        queries.reshape(tokens, -1, narrow), keys, values, pages, rows, folds=folds, **options
    )
    return result.reshape(queries.shape).swapaxes(2, 3).reshape(tokens, heads, head_dim), pages


def rotate_and_attend(
    projected: jax.Array,
    rotation: tuple[jax.Array, jax.Array] | None,
    pages: Pages,
    rows: Rows,
    *,
    heads: int,
    backend: Backend,
    **options: Unpack[Options],
) -> tuple[jax.Array, Pages]:
    """`attend`, after RoPE on the queries and keys.

    projected  [tokens, heads + 2 * kv_heads, head_dim]: queries, keys and values, or only the queries
    rotation   cosines and sines, each [tokens, 1, waves] in float32, or None for a layer without RoPE
    """
    if backend == Backend.NATIVE:
        return native.rotate_and_attend(projected, rotation, pages, rows, heads=heads, **options)

    def turned(part: jax.Array) -> jax.Array:
        return part if rotation is None else rotate(part, *rotation)

    queries, keys, values = turned(projected[:, :heads]), None, None
    if projected.shape[1] > heads:
        keys, values = jnp.split(projected[:, heads:], 2, axis=1)
        keys = turned(keys)
    return attend(queries, keys, values, pages, rows, backend=backend, **options)
