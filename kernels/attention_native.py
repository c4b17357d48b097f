"""Ragged paged attention on the CPU. The kernel is kernels/cpu/attention.h."""

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels import native
from podline.kernels.rows import Rows

HEAD_DIM_MULTIPLE = 8
PAGE_SIZE_MULTIPLE = 16


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    rows: Rows,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.attention.attend`. A row that reaches outside its arrays fails the call."""
    native.require()
    head_dim, page_size = queries.shape[2], pages.shape[2]
    if head_dim % HEAD_DIM_MULTIPLE:
        raise ValueError(f"head_dim must be a multiple of {HEAD_DIM_MULTIPLE} on the CPU, not {head_dim}")
    if page_size % PAGE_SIZE_MULTIPLE:
        raise ValueError(f"page_size must be a multiple of {PAGE_SIZE_MULTIPLE} on the CPU, not {page_size}")
    if pages.dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"Pages must be bfloat16 or float32 on the CPU, not {pages.dtype}")

    vectors = [array.astype(jnp.float32) for array in (queries, keys, values)]
    call = jax.ffi.ffi_call(native.ATTEND, (vectors[0], pages), input_output_aliases={3: 1})
    result, pages = call(*vectors, pages, *rows, scale=np.float32(scale))
    return result.astype(queries.dtype), pages
