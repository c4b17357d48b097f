"""Batch invariance: a token's bits depend on neither the size of its step nor its place in it.

Floats are summed in an order that compilers and collectives choose by the shapes of their arrays. Within
`is_invariant(True)`, programs are traced so that each sum has one order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

is_invariant = jax.make_user_context(default_value=False)

_TILE_TOKENS = 16
_TILE_NUMBERS = 1 << 14


def by_tiles(function: Callable[..., Any], *by_token: Any, size: int = _TILE_TOKENS) -> Any:
    """`function(*by_token)`, which treats each token apart. If need be, it only ever meets one shape."""
    if not is_invariant.value:
        return function(*by_token)
    tokens = len(by_token[0])

    def cut(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -tokens % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, size, *x.shape[1:])

    def run(tile: Any) -> Any:
        """A lone tile would otherwise be fused with its neighbours."""
        return lax.optimization_barrier(function(*lax.optimization_barrier(tile)))

    return jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:tokens], lax.map(run, jax.tree.map(cut, by_token)))


def sum_lines(x: jax.Array) -> jax.Array:
    """Over the last axis, which stays."""
    if not is_invariant.value:
        return x.sum(axis=-1, keepdims=True)
    size = max(_TILE_NUMBERS // x.shape[-1], 1)
    sums = by_tiles(partial(jnp.sum, axis=-1), x.reshape(-1, x.shape[-1]), size=size)
    return sums.reshape(*x.shape[:-1], 1)


def product(subscripts: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    """In float32. The first axis of `x` and of the result is that of the tokens."""
    precision, weight = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None, weight.astype(x.dtype)
    return by_tiles(
        lambda x: jnp.einsum(subscripts, x, weight, precision=precision, preferred_element_type=jnp.float32),
        x,
    )


def all_reduce(own: jax.Array, axis: str) -> jax.Array:
    if not _needs_order(own, axis):
        return lax.psum(own, axis)
    flat = jnp.pad(own.ravel(), (0, -own.size % lax.axis_size(axis)))
    return lax.all_gather(reduce_scatter(flat, axis), axis, tiled=True)[: own.size].reshape(own.shape)


def reduce_scatter(own: jax.Array, axis: str) -> jax.Array:
    """Along the first axis. A ring would begin each device's part at another device."""
    if not _needs_order(own, axis):
        return lax.psum_scatter(own, axis, tiled=True)
    parts = lax.all_to_all(own.reshape(lax.axis_size(axis), -1, *own.shape[1:]), axis, 0, 0)
    first, *others = jnp.unstack(parts.astype(jnp.float32))
    return sum(others, first).astype(own.dtype)


def _needs_order(own: jax.Array, axis: str) -> bool:
    return is_invariant.value and lax.axis_size(axis) > 2 and jnp.issubdtype(own.dtype, jnp.floating)
