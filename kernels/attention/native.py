"""Ragged paged attention on the CPU. The kernel is kernels/cpu/attention.h."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import native
from podline.kernels.attention.pages import Pages, PageShape, page_shape, unpack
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


def attend(
    queries: jax.Array,
    keys: jax.Array | None,
    values: jax.Array | None,
    pages: Pages,
    rows: Rows,
    *,
    scale: float,
    window: int | None = None,
) -> tuple[jax.Array, Pages]:
    """See `podline.kernels.attention.attend`. A row that reaches outside its arrays fails the call."""
    projected = queries if keys is None or values is None else jnp.concatenate([queries, keys, values], 1)
    return rotate_and_attend(projected, None, pages, rows, heads=queries.shape[1], scale=scale, window=window)


def rotate_and_attend(
    projected: jax.Array,
    rotation: tuple[jax.Array, jax.Array] | None,
    pages: Pages,
    rows: Rows,
    *,
    heads: int,
    scale: float,
    window: int | None = None,
) -> tuple[jax.Array, Pages]:
    native.require()
    (tokens, all_heads, head_dim), (entries, scales) = projected.shape, unpack(pages)
    _, kv_heads, page_size, _ = entries.shape
    describe_page(kv_heads, page_size, head_dim, pages.dtype)  # refuses what the kernel can't take

    inputs = projected.astype(jnp.float32), *(rotation or (native.ABSENT, native.ABSENT))
    updated = jax.tree.leaves(pages) if all_heads > heads else []
    results = jax.ShapeDtypeStruct((tokens, heads, head_dim), jnp.float32), *updated
    aliases = {len(inputs) + index: 1 + index for index in range(len(updated))}
    result, *updated = jax.ffi.ffi_call(native.ATTEND, results, input_output_aliases=aliases)(
        *inputs,
        entries,
        native.ABSENT if scales is None else scales,
        *rows,
        scale=np.float32(scale),
        window=np.int64(_NO_WINDOW if window is None else window),
        dtype=pages.dtype.name,
    )
    if updated:
        pages = jax.tree.unflatten(jax.tree.structure(pages), updated)
    return result.astype(projected.dtype), pages
