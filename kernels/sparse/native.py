"""The indexer on the CPU. The kernel is in kernels/cpu/attention/indexer.h."""

import jax
import jax.numpy as jnp

from podline.kernels import native
from podline.kernels.attention.native import over_one_head
from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows


def pick(queries: jax.Array, weights: jax.Array, pages: Pages, rows: Rows, count: int) -> jax.Array:
    """See `podline.kernels.sparse.pick_positions`."""
    call = jax.ffi.ffi_call(native.PICK, jax.ShapeDtypeStruct((len(queries), count), jnp.int32))
    return call(*over_one_head(queries, pages), weights, *rows, dtype=pages.dtype.name)
