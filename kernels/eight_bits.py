"""Activations, keys and values in 8 bits. A matrix unit multiplies two such operands at twice its rate."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def quantize(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """[..., width] in `dtype`, and [..., 1] scales. No token's numbers depend on another's."""
    wide, is_integer = x.astype(jnp.float32), jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    scales = jnp.maximum(jnp.abs(wide).max(axis=-1, keepdims=True) / largest, jnp.finfo(jnp.float32).tiny)
    scaled = (wide / scales).clip(-largest, largest)
    return (jnp.rint(scaled) if is_integer else scaled).astype(dtype), scales


def sum_dtype(operands: DTypeLike) -> DTypeLike:
    return jnp.int32 if operands == jnp.int8 else jnp.float32
