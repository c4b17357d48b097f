"""Activations times a packed weight matrix, or runs of rows times a matrix each: the experts of a mixture."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.backend import Backend
from podline.kernels.fusion import Norm, finish
from podline.kernels.invariance import is_invariant
from podline.kernels.matmul import native, pallas, pallas_nibbles, plain
from podline.kernels.matmul.layout import has_blocks
from podline.kernels.matmul.nibbles import Nibbles, check_packed


def matmul(
    x: jax.Array,
    packed: jax.Array | Nibbles,
    live: jax.Array,
    *,
    outputs: int,
    backend: Backend,
    scales: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: jax.Array | None = None,
    may_round: bool = False,
) -> jax.Array:
    """`finish(norm(x) @ weight.T, gate, residual)`, summed in float32. The weight has `outputs` rows.

    Only the first `live[0]` tokens matter. The native form spends no time on the others.
    With `may_round`, it may round `x` and multiply in integers: see kernels/cpu/matmul_integers.h.
    """
    tokens, inputs = x.shape
    check_packed(packed, scales, (), outputs, inputs, backend)
    dtype = x.dtype if out_dtype is None else out_dtype
    if backend == Backend.NATIVE:
        return native.matmul(x, packed, scales, live, outputs, norm, gate, residual, may_round).astype(dtype)
    x = x if norm is None else norm(x)
    # XLA would write the widened weight to HBM, and chooses the order of its sums by the step's size.
    if backend == Backend.PALLAS and (
        isinstance(packed, Nibbles) or has_blocks(scales) or is_invariant.value
    ):
        packed, scales = jax.tree.map(lambda leaf: leaf[None], (packed, scales))
        product = grouped_matmul(
            x, packed, live.clip(0, tokens), outputs=outputs, backend=backend, scales=scales, out_dtype=dtype
        )
        product = jnp.where(jnp.arange(tokens)[:, None] < live, product, 0)
    else:
        product = plain.matmul(x, packed, scales)
    return finish(product.astype(dtype), gate, residual)


def grouped_matmul(
    x: jax.Array,
    packed: jax.Array | Nibbles,
    sizes: jax.Array,
    *,
    outputs: int,
    backend: Backend,
    scales: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    may_round: bool = False,
) -> jax.Array:
    """The first `sizes[0]` rows of `x` times `packed[0]`, the next `sizes[1]` times `packed[1]`, and so on.

    x               [rows, inputs]
    packed, scales  those of `matmul`, with a leading axis of groups
    sizes           [groups], int32

    Returns [rows, outputs], summed in float32. Rows from `sizes.sum()` on are padding: they cost nothing,
    and their result may be anything, NaN too. The weight of a group with no rows is not read.
    """
    check_packed(packed, scales, sizes.shape, outputs, x.shape[1], backend)
    dtype = x.dtype if out_dtype is None else out_dtype
    if backend == Backend.NATIVE:
        return native.grouped_matmul(x, packed, sizes, scales, outputs, may_round).astype(dtype)
    if backend == Backend.PLAIN:
        return plain.grouped_matmul(x, packed, sizes, scales, outputs).astype(dtype)
    if isinstance(packed, Nibbles):
        return pallas_nibbles.grouped_matmul(x, packed, sizes, outputs=outputs, out_dtype=dtype)
    return pallas.grouped_matmul(x, packed, sizes, scales, out_dtype=dtype)[:, :outputs]
