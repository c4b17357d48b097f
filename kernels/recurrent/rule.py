"""The gated delta rule for one head, as both the plain and the Pallas form compute it.

For each token the state decays, and then moves what it holds for the key towards the value, by the rate:

    state *= exp(log_decay);  state += outer(key, rate * (value - key @ state));  result = query @ state

Here a token is a line of each operand. Decays and rates may repeat their number along the line.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A segment this short, such as a decode row, goes token by token.
MOST_STEPS = 16


class Inputs(NamedTuple):
    """Of a stream, in float32."""

    queries: jax.Array  # [tokens, key_heads, key_dim]
    keys: jax.Array
    values: jax.Array  # [tokens, key_heads, values_per_key, value_dim]
    log_decays: jax.Array  # [tokens, key_heads, values_per_key]
    rates: jax.Array


def step(state: jax.Array, token: Inputs) -> tuple[jax.Array, jax.Array]:
    """The result and the next state. A TPU's matrix unit would take longer to load the state than this."""
    query, key = (jnp.broadcast_to(line, state.shape[::-1]).T for line in (token.queries, token.keys))
    state *= jnp.exp(token.log_decays)
    state += key * (token.rates * (token.values - (key * state).sum(axis=0, keepdims=True)))
    return (query * state).sum(axis=0, keepdims=True), state


def chunk(state: jax.Array, tokens: Inputs, is_own: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for the tokens that the column `is_own` marks, all at once and by matmuls."""
    queries, keys, values, log_decays, rates = (jnp.where(is_own, part, 0) for part in tokens)
    later, earlier = (lax.broadcasted_iota(jnp.int32, (len(keys),) * 2, axis) for axis in (0, 1))
    across = jnp.where(later <= earlier, log_decays[:, :1], 0).sum(axis=0, keepdims=True)
    so_far = jnp.where(later == earlier, across, 0).sum(axis=1, keepdims=True)
    between = jnp.exp(jnp.where(later >= earlier, so_far - across, -jnp.inf))

    # Each token's correction depends on those before it, through a triangular system.
    overlaps = rates[:, :1] * between * _einsum("ik,jk->ij", keys, keys)
    surprises = rates * (values - jnp.exp(so_far) * _matmul(keys, state))
    corrections = _matmul(_invert(overlaps, later, earlier), surprises)
    attention = between * _einsum("ik,jk->ij", queries, keys)
    result = jnp.exp(so_far) * _matmul(queries, state) + _matmul(attention, corrections)
    whole = log_decays.sum(axis=0, keepdims=True)
    lasting = jnp.exp(jnp.minimum(whole - so_far, 0)) * corrections
    return result, jnp.exp(whole) * state + _einsum("ik,iv->kv", keys, lasting)


def _invert(lower: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """The identity plus what lies below the diagonal, by blocks that double.

    A series of its powers would be shorter, but cancels catastrophically when a key repeats.
    """

    def corners(level: int) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    inverse = jnp.where(row == column, 1.0, -corners(0))
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, corners(level)), inverse)
    return inverse


_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul = partial(_einsum, "ij,jk->ik")
