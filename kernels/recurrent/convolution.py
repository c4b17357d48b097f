"""The short causal convolution over a route's stream, and the tails of inputs that it keeps between steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.recurrent.route import Route


class Parameters(NamedTuple):
    """Of what comes before and after a rule, in float32."""

    filters: Any  # [taps, key_heads, channels]
    bias: Any = None  # [key_heads, channels]
    skips: Any = None  # [key_heads, values_per_key, value_dim]: the share of each value in its result


class Stream(NamedTuple):
    """Its inputs, in float32 and as wide as a tail."""

    own: jax.Array  # [stream, key_heads, width]
    tails: jax.Array  # [rows, key_heads, lines, width], of which the first lines come just before the row's
    lines: jax.Array  # what `taps` index
    taps: jax.Array

    def convolved(self, filters: jax.Array) -> jax.Array:
        taps = [*(self.lines[index] for index in jnp.unstack(self.taps[:, :-1], axis=1)), self.own]
        return weigh_taps(taps, filters)


def weigh_taps(taps: list[jax.Array], filters: Any) -> jax.Array:
    """Only the channels that have a filter."""
    products = [tap[..., : each.shape[-1]] * each for tap, each in zip(taps, filters, strict=True)]
    return sum(products[1:], products[0])


def take_in(new: jax.Array, pool: jax.Array, route: Route) -> tuple[Stream, jax.Array]:
    """The stream with the step's `new` inputs, and the pool of tails after it."""
    new = jnp.pad(new, ((0, 0), (0, 0), (0, pool.shape[3] - new.shape[2])))
    old = jnp.where(route.tail_sources[:, None, None, None] > 0, pool[route.tail_sources], 0)
    # Without the barrier, XLA would read the pool while it writes to it, and so copy it first.
    old, lines = lax.optimization_barrier(
        (old, jnp.concatenate([old.swapaxes(1, 2).reshape(-1, *new.shape[1:]), new]))
    )
    pool = pool.at[route.tail_targets].set(lines[route.tails].swapaxes(1, 2), mode="drop")
    return Stream(new if route.own is None else lines[route.taps[:, -1]], old, lines, route.taps), pool
