"""Activations times a weight matrix, which is packed once into the layout that its backend reads best.

The native layout is [panels, inputs, PANEL_WIDTH]: each panel holds consecutive outputs, and the last
is padded with zeros. The other backends keep [outputs, inputs].

An int8 or float8 weight comes with float32 scales, [outputs, blocks], which are packed like a weight:
`weight[o, i] = packed[o, i] * scales[o, i // (inputs // blocks)]`. Activations are never quantized.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels import grouped_matmul_pallas, native
from podline.kernels.backend import Backend
from podline.kernels.fusion import Norm, finish

PANEL_WIDTH = 32  # kPanelWidth in kernels/cpu/kernels.h
QUANTIZED_DTYPES = (jnp.int8, jnp.float8_e4m3fn)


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


def unpack(
    packed: jax.Array, *, outputs: int, backend: Backend, scales: jax.Array | None = None, dtype: DTypeLike
) -> jax.Array:
    """The weight, [outputs, inputs], with its scales applied. It is a copy, so this is for small matrices."""
    check_packed(packed, scales, (), outputs, packed.shape[1], backend)
    weight = packed
    if scales is not None:
        weight = packed.astype(jnp.float32) * scales.repeat(packed.shape[1] // scales.shape[1], axis=1)
    if backend == Backend.NATIVE:
        weight = weight.swapaxes(1, 2).reshape(-1, packed.shape[1])[:outputs]
    return weight.astype(dtype)


def check_packed(
    packed: jax.Array,
    scales: jax.Array | None,
    groups: tuple[int, ...],
    outputs: int,
    inputs: int,
    backend: Backend,
) -> None:
    """Raise ValueError unless these are `groups` packed weights, with scales exactly if they need them."""
    if packed.shape != (*groups, *packed_shape(outputs, inputs, backend)):
        raise ValueError(f"{packed.shape} is not a {[*groups, outputs, inputs]} weight packed for {backend}")
    if (scales is None) == (packed.dtype in QUANTIZED_DTYPES):
        raise ValueError(f"A {packed.dtype} weight {'needs' if scales is None else 'takes no'} scales")
    if scales is None:
        return
    blocks = scales.shape[len(groups) + 1] if scales.ndim == packed.ndim else 0
    if not blocks or inputs % blocks or scales.shape != (*groups, *packed_shape(outputs, blocks, backend)):
        raise ValueError(f"Scales of shape {scales.shape} do not divide a weight packed as {packed.shape}")
    if scales.dtype != jnp.float32:
        raise ValueError(f"Scales must be float32, not {scales.dtype}")


def matmul(
    x: jax.Array,
    packed: jax.Array,
    live: jax.Array,
    *,
    outputs: int,
    backend: Backend,
    scales: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`finish(norm(x) @ weight.T, gate, residual)`, summed in float32. The weight has `outputs` rows.

    Only the first `live[0]` tokens matter. The native form spends no time on the others.
    """
    tokens, inputs = x.shape
    check_packed(packed, scales, (), outputs, inputs, backend)
    dtype = x.dtype if out_dtype is None else out_dtype
    if backend == Backend.NATIVE:
        return _native(x, packed, scales, live, outputs, norm, gate, residual).astype(dtype)
    x = x if norm is None else norm(x)
    if scales is None:
        product = _multiply(x, packed)
    elif scales.shape[1] == 1:
        # On a TPU, XLA widens the weight inside the product.
        product = _multiply(x, packed.astype(x.dtype)) * scales.T
    elif backend == Backend.PALLAS:
        # With blocks, XLA would write the widened weight to HBM.
        sizes = live.clip(0, tokens)
        product = grouped_matmul_pallas.grouped_matmul(x, packed[None], sizes, scales[None], out_dtype=dtype)
        product = jnp.where(jnp.arange(tokens)[:, None] < live, product, 0)
    else:
        product = _multiply(x, unpack(packed, outputs=outputs, backend=backend, scales=scales, dtype=x.dtype))
    return finish(product.astype(dtype), gate, residual)


def _native(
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
        return finish(_native(x, packed, scales, live, outputs, norm, None, None), gate, residual)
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


def _multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
    # With mixed operand types, XLA would convert the weight on every call.
    return jnp.einsum(
        "ti,oi->to",
        x.astype(weight.dtype),
        weight,
        precision=jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def take_rows(packed: jax.Array, ids: jax.Array, *, backend: Backend) -> jax.Array:
    """`weight[ids]`, [tokens, inputs], in the weight's dtype, so that a tied embedding is stored once."""
    if backend != Backend.NATIVE:
        return packed[ids]
    return packed[ids // PANEL_WIDTH, :, ids % PANEL_WIDTH]
