"""Matmuls on the CPU. The kernels are in kernels/cpu/matmul.h."""

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels import native
from podline.kernels.fusion import Norm, finish
from podline.kernels.matmul.layout import PANEL_WIDTH


def matmul(
    x: jax.Array,
    packed: jax.Array,
    scales: jax.Array | None,
    live: jax.Array,
    outputs: int,
    norm: Norm | None,
    gate: str | None,
    residual: jax.Array | None,
) -> jax.Array:
    native.require()
    if gate and outputs % (2 * PANEL_WIDTH):  # The kernel pairs whole panels of gates and values.
        return finish(matmul(x, packed, scales, live, outputs, norm, None, None), gate, residual)
    result = jax.ShapeDtypeStruct((len(x), outputs // 2 if gate else outputs), jnp.float32)
    return jax.ffi.ffi_call(native.MATMUL, result)(
        x.astype(jnp.float32),
        packed,
        native.ABSENT if scales is None else scales,
        live,
        native.ABSENT if norm is None else norm.gains,
        native.ABSENT if residual is None else residual.astype(jnp.float32),
        norm_eps=np.float32(0 if norm is None else norm.eps),
        gate=gate or "",
    )


def grouped_matmul(
    x: jax.Array, packed: jax.Array, sizes: jax.Array, scales: jax.Array | None, outputs: int
) -> jax.Array:
    native.require()
    call = jax.ffi.ffi_call(native.GROUPED_MATMUL, jax.ShapeDtypeStruct((len(x), outputs), jnp.float32))
    return call(x.astype(jnp.float32), packed, native.ABSENT if scales is None else scales, sizes)
