"""The cores of recurrent layers: a short causal convolution, alone or before one of rule.py's rules.

A sequence's past is one *state*, whose size doesn't depend on its length. States are paged: entry i of a
page table holds the state after the last settled token of page i, or is 0 where none is kept. So a sequence
that crosses into the next page leaves a snapshot behind.

Drafts are run but not settled. A state keeps their inputs, and the next step takes in the accepted ones
before its own tokens. A step so reads and writes one state for each row, however many drafts it has.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention.pallas_blocks import LANES
from podline.kernels.backend import Backend
from podline.kernels.recurrent import native, pallas, plain
from podline.kernels.recurrent.route import Route
from podline.kernels.recurrent.rule import GatedDelta, Inputs, KimiDelta, Mamba2

_L2_EPS = 1e-6
_FORMS = {Backend.PLAIN: plain, Backend.PALLAS: pallas, Backend.NATIVE: native}


class States(NamedTuple):
    """A pool has one more axis in front. Its state 0 is never read."""

    matrices: Any  # [key_heads, values_per_key, key_dim, value_dim], or None for a convolution alone
    tails: Any  # [key_heads, lines, width]: the inputs of the last settled tokens, and of drafts after them


def describe_state(
    key_heads: int, values_per_key: int, key_dim: int, value_dim: int, lines: int, decays: int = 1
) -> States:
    """`decays` is how many numbers a token has by which to decay one matrix."""
    width = 2 * key_dim + values_per_key * (value_dim + (1 + decays) * bool(key_dim))
    matrices = jax.ShapeDtypeStruct((key_heads, values_per_key, key_dim, value_dim), jnp.float32)
    tails = jax.ShapeDtypeStruct((key_heads, lines, width + -width % LANES), jnp.float32)
    return States(matrices if key_dim else None, tails)


def convolve(inputs: jax.Array, filters: jax.Array, states: States, route: Route) -> tuple[jax.Array, States]:
    """Like `gated_delta` without the rule. `inputs` and the result are [tokens, heads, channels]."""
    mixed, _, tails = _convolve(inputs.astype(jnp.float32), filters, states.tails, route)
    return _own(mixed, route), States(None, tails)


def _convolve(
    new: jax.Array, filters: jax.Array, tails: jax.Array, route: Route
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For the route's stream: the channels that have a filter, and the others as they were. And the tails."""
    channels, width = filters.shape[2], new.shape[2]
    new = jnp.pad(new, ((0, 0), (0, 0), (0, tails.shape[3] - width)))
    old = jnp.where(route.tail_sources[:, None, None, None] > 0, tails[route.tail_sources], 0)
    # Without the barrier, XLA would read the pool while it writes to it, and so copy it first.
    lines = lax.optimization_barrier(jnp.concatenate([old.swapaxes(1, 2).reshape(-1, *new.shape[1:]), new]))
    tails = tails.at[route.tail_targets].set(lines[route.tails].swapaxes(1, 2), mode="drop")
    taps = [lines[index] for index in jnp.unstack(route.taps, axis=1)]
    products = [tap[..., :channels] * each for tap, each in zip(taps, filters, strict=True)]
    return sum(products[1:], products[0]), taps[-1][..., channels:width], tails


def gated_delta(
    projected: jax.Array,
    log_decays: jax.Array,
    rates: jax.Array,
    filters: jax.Array,
    states: States,
    route: Route,
    *,
    backend: Backend,
) -> tuple[jax.Array, States]:
    """Run each row on from its state, and store the states that its page table has room for.

    projected          [tokens, key_heads, channels]: a query, a key, and the values that share them
    log_decays, rates  [tokens, key_heads, values_per_key]. In Kimi's rule, decays have key_dim too.
    filters            [taps, key_heads, channels], of which the last meets the token itself
    states             a pool of `describe_state`, updated in place when donated

    Returns [tokens, key_heads, values_per_key, value_dim] in float32, which for padding is anything finite,
    and the states. No row may start from a state that the same call stores.
    """
    (_, heads, group, key_dim, _), by_key = states.matrices.shape, log_decays.ndim == 4
    numbers = [part.reshape(len(part), heads, -1) for part in (rates, log_decays)]
    new = jnp.concatenate([projected, *numbers], axis=2, dtype=jnp.float32)
    mixed, passed, tails = _convolve(new, filters, states.tails, route)
    queries, keys, values = jnp.split(jax.nn.silu(mixed), [key_dim, 2 * key_dim], axis=2)
    by_value = (values, passed[..., group:], passed[..., :group])
    inputs = Inputs(
        _unit(queries) * key_dim**-0.5,
        _unit(keys),
        *(part.reshape(len(part), heads, group, -1) for part in by_value),
    )
    rule = KimiDelta() if by_key else GatedDelta()
    result, matrices = _FORMS[backend].recur(inputs, states.matrices, route.segments, rule)
    return _own(result, route), States(matrices, tails)


def selective_scan(
    projected: jax.Array,
    steps: jax.Array,
    speeds: jax.Array,
    skips: jax.Array,
    filters: jax.Array,
    bias: jax.Array | float,
    states: States,
    route: Route,
    *,
    backend: Backend,
) -> tuple[jax.Array, States]:
    """Mamba-2, laid out like `gated_delta`. A group is a key head, C its query, B its key and x its values.

    steps          [tokens, key_heads, heads in each]: the rates
    speeds, skips  [key_heads, heads in each]: a state's decay in a step of 1, and the share of x in a result
    bias           [key_heads, channels], of the convolution
    """
    _, heads, group, key_dim, _ = states.matrices.shape
    new = jnp.concatenate([projected, steps], axis=2, dtype=jnp.float32)
    mixed, steps, tails = _convolve(new, filters, states.tails, route)
    queries, keys, values = jnp.split(jax.nn.silu(mixed + bias), [key_dim, 2 * key_dim], axis=2)
    by_value = (part.reshape(len(part), heads, group, -1) for part in (values, -speeds * steps, steps))
    inputs, rule = Inputs(queries, keys, *by_value), Mamba2(steps.shape[2] // group)
    result, matrices = _FORMS[backend].recur(inputs, states.matrices, route.segments, rule)
    skipped = (values.reshape(*steps.shape, -1) * skips[..., None]).reshape(result.shape)
    return _own(result + skipped, route), States(matrices, tails)


def _own(stream: jax.Array, route: Route) -> jax.Array:
    return stream if route.own is None else stream[route.own]


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * lax.rsqrt(jnp.sum(vectors * vectors, axis=-1, keepdims=True) + _L2_EPS)
