"""Ragged paged attention on the CPU. The kernels are in kernels/cpu."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import native
from podline.kernels.attention.pages import Pages, PageShape, folds_of, page_shape, unpack
from podline.kernels.attention.rows import Rows

HEAD_DIM_MULTIPLE = 8
PAGE_SIZE_MULTIPLE = 16

_NO_WINDOW = 1 << 31  # longer than any sequence


def describe_page(kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike) -> PageShape:
    """One page of one layer."""
    if head_dim % HEAD_DIM_MULTIPLE:
        raise ValueError(f"head_dim must be a multiple of {HEAD_DIM_MULTIPLE} on the CPU, not {head_dim}")
    if page_size % PAGE_SIZE_MULTIPLE:
        raise ValueError(f"page_size must be a multiple of {PAGE_SIZE_MULTIPLE} on the CPU, not {page_size}")
    # The sizes are those of the other forms. The order within a head is described in kernels/cpu/kernels.h.
    return page_shape(kv_heads, page_size, 2 * head_dim, dtype)


def rotate_and_attend(
    projected: jax.Array,
    rotation: tuple[jax.Array, jax.Array] | None,
    pages: Pages,
    rows: Rows,
    *,
    heads: int,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
    chunked: bool = False,
    sinks: jax.Array | None = None,
    ahead: jax.Array | None = None,
) -> tuple[jax.Array, Pages]:
    """See `podline.kernels.attention.rotate_and_attend`. A row outside its arrays fails the call."""
    (tokens, all_heads, head_dim), (entries, scales) = projected.shape, unpack(pages)
    (kv_heads, folds), page_size = folds_of(pages, head_dim), entries.shape[2]
    describe_page(kv_heads, page_size, head_dim, pages.dtype)  # refuses what the kernel can't take

    inputs = (
        projected.astype(jnp.float32),
        *(rotation or (native.ABSENT, native.ABSENT)),
        native.ABSENT if sinks is None else sinks,
        native.ABSENT.astype(np.int32) if ahead is None else ahead,
    )
    pools = (
        entries.reshape(len(entries), kv_heads, page_size, -1),
        native.ABSENT if scales is None else scales,
    )
    leaves, structure = jax.tree.flatten(pages)
    stored = pools[: len(leaves)] if all_heads > heads else ()
    results = jax.ShapeDtypeStruct((tokens, heads, head_dim), jnp.float32), *stored
    aliases = {len(inputs) + index: 1 + index for index in range(len(stored))}
    result, *updated = native.kernel("attend", results, aliases)(
        *inputs,
        *pools,
        *rows,
        scale=np.float32(scale),
        cap=np.float32(cap or 0),
        window=np.int64(_NO_WINDOW if window is None else window),
        chunked=chunked,
        folds=np.int64(folds),
        dtype=pages.dtype.name,
    )
    if updated:
        pages = jax.tree.unflatten(structure, [updated[0].reshape(entries.shape), *updated[1:]])
    return result.astype(projected.dtype), pages


def read_latent(queries: jax.Array, pages: Pages, rows: Rows, **options: Any) -> jax.Array:
    """Like `podline.kernels.attention.plain.read`."""
    return read_entries(queries, pages, rows, **options)[0]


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
) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.sparse.plain.read_entries`."""
    results = [jax.ShapeDtypeStruct((*queries.shape[:2], *last), jnp.float32) for last in ([latent_dim], [])]
    result, log_totals = native.kernel("attend_latent", results)(
        *_over_one_head(queries, pages),
        jnp.zeros((len(queries), 0), jnp.int32) if picks is None else picks,
        *rows,
        scale=np.float32(scale),
        rate=np.int64(rate),
        window=np.int64(window or _NO_WINDOW),
        dtype=pages.dtype.name,
    )
    return result.astype(queries.dtype), log_totals


def pick(
    queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows, count: int, **sizes: int
) -> jax.Array:
    """See `podline.kernels.sparse.pick`. The kernel is in kernels/cpu/attention/indexer.h."""
    call = native.kernel("pick", jax.ShapeDtypeStruct((len(queries), count), jnp.int32))
    attributes = {name: np.int64(size) for name, size in sizes.items()}
    return call(*_over_one_head(queries, pages), weights, *rows, dtype=pages.dtype.name, **attributes)


def _over_one_head(queries: jax.Array, pages: Pages) -> tuple[Any, ...]:
    entries, scales = unpack(pages)
    return queries.astype(jnp.float32), entries, native.ABSENT if scales is None else scales
