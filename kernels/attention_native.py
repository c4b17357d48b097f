"""Ragged paged attention on the CPU. The kernel is kernels/cpu/attention.h."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import native
from podline.kernels.rows import Rows

HEAD_DIM_MULTIPLE = 8
PAGE_SIZE_MULTIPLE = 16

_WIDE_DTYPES = (jnp.float32, jnp.bfloat16)
_SCALED_DTYPES = (jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)


def describe_page(
    kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike
) -> jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...]:
    """One page of one layer. An 8-bit page is a pair: its entries, and a scale for each key and value."""
    dtype = jnp.dtype(dtype)
    if head_dim % HEAD_DIM_MULTIPLE:
        raise ValueError(f"head_dim must be a multiple of {HEAD_DIM_MULTIPLE} on the CPU, not {head_dim}")
    if page_size % PAGE_SIZE_MULTIPLE:
        raise ValueError(f"page_size must be a multiple of {PAGE_SIZE_MULTIPLE} on the CPU, not {page_size}")
    entries = jax.ShapeDtypeStruct((kv_heads, page_size, 2 * head_dim), dtype)
    if dtype in _WIDE_DTYPES:
        return entries
    if dtype in _SCALED_DTYPES:
        return entries, jax.ShapeDtypeStruct((kv_heads, page_size, 2), jnp.float32)
    names = ", ".join(jnp.dtype(known).name for known in _WIDE_DTYPES + _SCALED_DTYPES)
    raise ValueError(f"Pages on the CPU must be one of {names}, not {dtype}")


def attend[Pages: (jax.Array, tuple[jax.Array, ...])](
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
    if window is not None or keys is None or values is None or isinstance(pages, tuple):
        raise NotImplementedError("The native kernel has no windows, shared layers or 8-bit pages yet")
    describe_page(*pages.shape[1:3], queries.shape[2], pages.dtype)
    vectors = [array.astype(jnp.float32) for array in (queries, keys, values)]
    call = jax.ffi.ffi_call(native.ATTEND, (vectors[0], pages), input_output_aliases={3: 1})
    result, pages = call(*vectors, pages, *rows, scale=np.float32(scale))
    return result.astype(queries.dtype), pages
