"""Matmuls in JAX alone: the oracle for the other forms, and the fallback on any device."""

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.backend import Backend
from podline.kernels.eight_bits import sum_dtype
from podline.kernels.matmul.layout import unpack
from podline.kernels.matmul.nibbles import Nibbles, widen

_BLOCK_ROWS = 16


def matmul(x: jax.Array, weight: jax.Array | Nibbles, scales: jax.Array | None) -> jax.Array:
    """The result is in float32."""
    if isinstance(weight, Nibbles):
        return _multiply(x, widen(weight, len(weight.words), x.shape[1], Backend.PLAIN).astype(x.dtype))
    if scales is None:
        return _multiply(x, weight)
    if scales.shape[1] == 1:
        # On a TPU, XLA widens the weight inside the product.
        return _multiply(x, weight.astype(x.dtype)) * scales.T
    dtype = x.dtype if x.itemsize > 1 else jnp.float32
    return _multiply(
        x, unpack(weight, outputs=len(weight), backend=Backend.PLAIN, scales=scales, dtype=dtype)
    )


def grouped_matmul(
    x: jax.Array, packed: jax.Array | Nibbles, sizes: jax.Array, scales: jax.Array | None, outputs: int
) -> jax.Array:
    """A loop over each group's own rows. On a CPU, `lax.ragged_dot` multiplies every row by every group."""
    rows, block_rows = len(x), min(len(x), _BLOCK_ROWS)
    # A group's last block may reach past the last row, and a slice that doesn't fit would be shifted.
    x = jnp.pad(x, ((0, block_rows - 1), (0, 0)))
    starts = jnp.cumsum(sizes) - sizes

    def multiply_group(group: jax.Array, result: jax.Array) -> jax.Array:
        def multiply_block(block: jax.Array, result: jax.Array) -> jax.Array:
            first = starts[group] + block * block_rows
            own = jax.tree.map(lambda leaf: leaf[group], (packed, scales))
            product = matmul(lax.dynamic_slice_in_dim(x, first, block_rows), *own)
            # What lies past the group's end is padding, or a later group overwrites it.
            return lax.dynamic_update_slice_in_dim(result, product, first, axis=0)

        return lax.fori_loop(0, -(-sizes[group] // block_rows), multiply_block, result)

    return lax.fori_loop(0, len(sizes), multiply_group, jnp.zeros((len(x), outputs), jnp.float32))[:rows]


def _multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
    # With mixed operand types, XLA would convert the weight on every call.
    return jnp.einsum(
        "ti,oi->to",
        x.astype(weight.dtype),
        weight,
        precision=jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None,
        preferred_element_type=sum_dtype(weight.dtype),
    ).astype(jnp.float32)
