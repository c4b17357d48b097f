"""How a weight matrix is packed, once, into the layout that its backend reads best.

The native layout is [panels, inputs, PANEL_WIDTH]: each panel holds consecutive outputs, and the last
is padded with zeros. The other backends keep [outputs, inputs].

An int8 or float8 weight comes with float32 scales, [outputs, blocks], which are packed like a weight:
`weight[o, i] = packed[o, i] * scales[o, i // (inputs // blocks)]`. It also takes activations of its own type.
For Pallas, a weight of several blocks and its scales are transposed, with their outputs padded to whole
lanes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels.backend import Backend

PANEL_WIDTH = 32  # kPanelWidth in kernels/cpu/kernels.h
_LANES = 128
QUANTIZED_DTYPES = (jnp.int8, jnp.float8_e4m3fn)


def has_blocks(scales: jax.Array | None) -> bool:
    """Outside the native layout, which always has panels."""
    return scales is not None and scales.shape[-1] > 1


def packed_shape(outputs: int, inputs: int, backend: Backend, blocks: int = 1) -> tuple[int, ...]:
    if backend == Backend.PALLAS and blocks > 1:
        return (inputs, outputs + -outputs % _LANES)
    if backend != Backend.NATIVE:
        return (outputs, inputs)
    return (-(-outputs // PANEL_WIDTH), inputs, PANEL_WIDTH)


def pack(weight: np.ndarray, backend: Backend, blocks: int = 1) -> np.ndarray:
    """Lay out `weight`, [outputs, inputs], for `matmul` and `take_rows`."""
    if backend == Backend.PALLAS and blocks > 1:
        return np.pad(weight.T, ((0, 0), (0, -len(weight) % _LANES)))
    if backend != Backend.NATIVE:
        return weight
    if missing := -len(weight) % PANEL_WIDTH:
        weight = np.pad(weight, ((0, missing), (0, 0)))
    # XLA transposes what it is given five times as fast as NumPy does, and compiles nothing for that.
    panels = weight.view(f"u{weight.itemsize}").reshape(-1, PANEL_WIDTH, weight.shape[1]).swapaxes(1, 2)
    return np.asarray(jax.device_put(panels)).view(weight.dtype)


def unpack(
    packed: jax.Array, *, outputs: int, backend: Backend, scales: jax.Array | None = None, dtype: DTypeLike
) -> jax.Array:
    """The weight, [outputs, inputs], with its scales applied. It is a copy, so this is for small matrices."""
    if backend == Backend.PALLAS and has_blocks(scales):
        packed, scales = jax.tree.map(lambda part: part.T[:outputs], (packed, scales))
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
    blocks = 1
    if scales is not None:
        is_transposed = backend == Backend.PALLAS and has_blocks(scales)
        blocks = scales.shape[len(groups) + (not is_transposed)] if scales.ndim == packed.ndim else 0
    if packed.shape != (*groups, *packed_shape(outputs, inputs, backend, blocks)):
        raise ValueError(f"{packed.shape} is not a {[*groups, outputs, inputs]} weight packed for {backend}")
    if (scales is None) == (packed.dtype in QUANTIZED_DTYPES):
        raise ValueError(f"A {packed.dtype} weight {'needs' if scales is None else 'takes no'} scales")
    if scales is None:
        return
    if (
        not blocks
        or inputs % blocks
        or scales.shape != (*groups, *packed_shape(outputs, blocks, backend, blocks))
    ):
        raise ValueError(f"Scales of shape {scales.shape} do not divide a weight packed as {packed.shape}")
    if scales.dtype != jnp.float32:
        raise ValueError(f"Scales must be float32, not {scales.dtype}")


def take_rows(packed: jax.Array, ids: jax.Array, *, backend: Backend) -> jax.Array:
    """`weight[ids]`, [tokens, inputs], in the weight's dtype, so that a tied embedding is stored once."""
    if backend != Backend.NATIVE:
        return packed[ids]
    return packed[ids // PANEL_WIDTH, :, ids % PANEL_WIDTH]
