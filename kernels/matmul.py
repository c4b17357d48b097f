"""Activations times a weight matrix, which is packed once into the layout that its backend reads best.

The native layout is [panels, inputs, PANEL_WIDTH]: each panel holds consecutive outputs, and the last
is padded with zeros. The other backends keep [outputs, inputs].
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import native
from podline.kernels.backend import Backend

PANEL_WIDTH = 32  # kPanelWidth in kernels/cpu/kernels.h


def packed_shape(outputs: int, inputs: int, backend: Backend) -> tuple[int, ...]:
    if backend != Backend.NATIVE:
        return (outputs, inputs)
    return (-(-outputs // PANEL_WIDTH), inputs, PANEL_WIDTH)


def pack(weight: np.ndarray, backend: Backend) -> np.ndarray:
    """Lay out `weight`, [outputs, inputs], for `matmul` and `take_rows`."""
    if backend != Backend.NATIVE:
        return weight
    outputs, inputs = weight.shape
    packed = np.zeros(packed_shape(outputs, inputs, backend), weight.dtype)
    # NumPy copies its own integers much faster than it does bfloat16.
    bits = f"u{weight.itemsize}"
    for panel, first in zip(packed.view(bits), range(0, outputs, PANEL_WIDTH), strict=True):
        rows = weight[first : first + PANEL_WIDTH].view(bits)
        panel[:, : len(rows)] = rows.T
    return packed


def matmul(
    x: jax.Array,
    packed: jax.Array,
    live: jax.Array,
    *,
    outputs: int,
    backend: Backend,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`x @ weight.T`, [tokens, outputs], summed in float32.

    Only the first `live[0]` tokens matter. The native form spends no time on the others and gives zeros.
    """
    tokens, inputs = x.shape
    if packed.shape != packed_shape(outputs, inputs, backend):
        raise ValueError(f"{packed.shape} is not a [{outputs}, {inputs}] weight packed for {backend}")
    if backend == Backend.NATIVE:
        native.require()
        call = jax.ffi.ffi_call(native.MATMUL, jax.ShapeDtypeStruct((tokens, outputs), jnp.float32))
        product = call(x.astype(jnp.float32), packed, live)
    else:
        # With mixed operand types, XLA would convert the weight on every call.
        product = jnp.einsum(
            "ti,oi->to",
            x.astype(packed.dtype),
            packed,
            precision=jax.lax.Precision.HIGHEST if packed.dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )
    return product.astype(x.dtype if out_dtype is None else out_dtype)


def take_rows(packed: jax.Array, ids: jax.Array, *, backend: Backend) -> jax.Array:
    """`weight[ids]`, [tokens, inputs], in the weight's dtype, so that a tied embedding is stored once."""
    if backend != Backend.NATIVE:
        return packed[ids]
    return packed[ids // PANEL_WIDTH, :, ids % PANEL_WIDTH]
