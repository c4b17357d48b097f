"""Runs of rows, each times its own weight matrix: the experts of a mixture."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from podline.kernels import grouped_matmul_pallas, native
from podline.kernels.backend import Backend
from podline.kernels.matmul import check_packed, matmul

_PLAIN_BLOCK_ROWS = 16


def grouped_matmul(
    x: jax.Array,
    packed: jax.Array,
    sizes: jax.Array,
    *,
    outputs: int,
    backend: Backend,
    scales: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """The first `sizes[0]` rows of `x` times `packed[0]`, the next `sizes[1]` times `packed[1]`, and so on.

    x               [rows, inputs]
    packed, scales  those of `podline.kernels.matmul.matmul`, with a leading axis of groups
    sizes           [groups], int32

    Returns [rows, outputs], summed in float32. Rows from `sizes.sum()` on are padding: they cost nothing,
    and their result may be anything, NaN too. The weight of a group with no rows is not read.
    """
    check_packed(packed, scales, sizes.shape, outputs, x.shape[1], backend)
    dtype = x.dtype if out_dtype is None else out_dtype
    if backend == Backend.NATIVE:
        native.require()
        call = jax.ffi.ffi_call(native.GROUPED_MATMUL, jax.ShapeDtypeStruct((len(x), outputs), jnp.float32))
        scales_operand = native.ABSENT if scales is None else scales
        return call(x.astype(jnp.float32), packed, scales_operand, sizes).astype(dtype)
    if backend == Backend.PALLAS:
        return grouped_matmul_pallas.grouped_matmul(x, packed, sizes, scales, out_dtype=dtype)
    return _plain(x, packed, sizes, scales).astype(dtype)


def _plain(x: jax.Array, packed: jax.Array, sizes: jax.Array, scales: jax.Array | None) -> jax.Array:
    """A loop over each group's own rows. On a CPU, `lax.ragged_dot` multiplies every row by every group."""
    rows, outputs, block_rows = len(x), packed.shape[1], min(len(x), _PLAIN_BLOCK_ROWS)
    # A group's last block may reach past the last row, and a slice that doesn't fit would be shifted.
    x = jnp.pad(x, ((0, block_rows - 1), (0, 0)))
    starts = jnp.cumsum(sizes) - sizes

    def multiply_group(group: jax.Array, result: jax.Array) -> jax.Array:
        def multiply_block(block: jax.Array, result: jax.Array) -> jax.Array:
            first = starts[group] + block * block_rows
            product = matmul(
                lax.dynamic_slice_in_dim(x, first, block_rows),
                packed[group],
                sizes[group, None] - block * block_rows,
                outputs=outputs,
                backend=Backend.PLAIN,
                scales=None if scales is None else scales[group],
                out_dtype=jnp.float32,
            )
            # What lies past the group's end is padding, or a later group overwrites it.
            return lax.dynamic_update_slice_in_dim(result, product, first, axis=0)

        return lax.fori_loop(0, -(-sizes[group] // block_rows), multiply_block, result)

    return lax.fori_loop(0, len(sizes), multiply_group, jnp.zeros((len(x), outputs), jnp.float32))[:rows]
