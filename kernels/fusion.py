"""The small steps around a matmul or an attention, in plain JAX. The native kernels do them in passing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.invariance import sum_lines

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def normalize(x: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(sum_lines(wide * wide) / x.shape[-1] + eps)


class Norm(NamedTuple):
    """RMSNorm over the last axis."""

    gains: jax.Array  # float32
    eps: float

    def __call__(self, x: jax.Array) -> jax.Array:
        return (normalize(x, self.eps) * self.gains).astype(x.dtype)


def finish(y: jax.Array, gate: str | None = None, residual: jax.Array | None = None) -> jax.Array:
    """`gate` names an activation for the first half of `y`, which then multiplies the second half."""
    if gate is not None:
        gates, values = jnp.split(y, 2, axis=-1)
        y = ACTIVATIONS[gate](gates) * values
    return y if residual is None else residual.astype(y.dtype) + y


def rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool = False) -> jax.Array:
    """RoPE, on as many of a head's first numbers as there are waves for.

    The result is never interleaved, which queries and keys needn't be as long as they agree.
    """
    wide, still = jnp.split(heads.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*turned, still], axis=-1).astype(heads.dtype)
