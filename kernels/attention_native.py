"""Ragged paged attention on the CPU. The kernel is kernels/cpu/attention.h."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import native
from podline.kernels.pages import Pages, PageShape, describe
from podline.kernels.rows import Rows

HEAD_DIM_MULTIPLE = 8
PAGE_SIZE_MULTIPLE = 16

_NO_WINDOW = 1 << 31  # longer than any sequence


def describe_page(kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike) -> PageShape:
    """One page of one layer. An 8-bit page is a pair: its entries, and a scale for each key and value."""
    if head_dim % HEAD_DIM_MULTIPLE:
        raise ValueError(f"head_dim must be a multiple of {HEAD_DIM_MULTIPLE} on the CPU, not {head_dim}")
    if page_size % PAGE_SIZE_MULTIPLE:
        raise ValueError(f"page_size must be a multiple of {PAGE_SIZE_MULTIPLE} on the CPU, not {page_size}")
    # The sizes are those of the other forms. The order within a head is described in kernels/cpu/kernels.h.
    return describe(kv_heads, page_size, 2 * head_dim, dtype)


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
    native.require()
    head_dim, pool = queries.shape[2], jax.tree.leaves(pages)
    _, kv_heads, page_size, _ = pool[0].shape
    describe_page(kv_heads, page_size, head_dim, pool[0].dtype)  # refuses what the kernel can't take
    if keys is None or values is None:
        keys = values = jnp.zeros((0, kv_heads, head_dim))
        updated = []
    else:
        updated = pool

    vectors = [array.astype(jnp.float32) for array in (queries, keys, values)]
    aliases = {len(vectors) + index: 1 + index for index in range(len(updated))}
    result, *updated = jax.ffi.ffi_call(native.ATTEND, (vectors[0], *updated), input_output_aliases=aliases)(
        *vectors,
        pool[0],
        pool[1] if len(pool) > 1 else native.NO_SCALES,
        *rows,
        scale=np.float32(scale),
        window=np.int64(_NO_WINDOW if window is None else window),
    )
    return result.astype(queries.dtype), jax.tree.unflatten(jax.tree.structure(pages), updated or pool)
