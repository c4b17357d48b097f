"""The cores of recurrent layers: a short causal convolution, alone or before one of rule.py's rules.

A sequence's past is one *state*, whose size doesn't depend on its length. States are paged: entry i of a
page table holds the state after the last settled token of page i, or is 0 where none is kept. So a sequence
that crosses into the next page leaves a snapshot behind.

Drafts are run but not settled. A state keeps their inputs, and the next step takes in the accepted ones
before its own tokens. A step so reads and writes one state for each row, however many drafts it has.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from podline.kernels.attention.pallas_blocks import LANES
from podline.kernels.backend import Backend
from podline.kernels.invariance import by_tiles
from podline.kernels.recurrent import native, pallas, plain
from podline.kernels.recurrent.convolution import Parameters, Stream, take_in
from podline.kernels.recurrent.route import Route
from podline.kernels.recurrent.rule import GatedDelta, Inputs, KimiDelta, Mamba2, Rule, activate, normed

_FORMS = {Backend.PLAIN: plain, Backend.NATIVE: native}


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
    stream, tails = take_in(inputs.astype(jnp.float32), states.tails, route)
    return _own(stream.convolved(filters), route), States(None, tails)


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
    (_, heads, group, *_), rule = states.matrices.shape, KimiDelta() if log_decays.ndim == 4 else GatedDelta()
    numbers = [part.reshape(len(part), heads, -1) for part in (rates, log_decays)]
    new = jnp.concatenate([projected, *numbers], axis=2, dtype=jnp.float32)
    stream, tails = take_in(new, states.tails, route)
    rates, log_decays = jnp.split(stream.own[..., projected.shape[2] : new.shape[2]], [group], axis=2)
    gates = log_decays, rates
    result, matrices = _recur(rule, stream, Parameters(filters), gates, states.matrices, route, backend)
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
    _, heads, group, _, value_dim = states.matrices.shape
    new = jnp.concatenate([projected, steps], axis=2, dtype=jnp.float32)
    stream, tails = take_in(new, states.tails, route)
    steps, rule = stream.own[..., projected.shape[2] : new.shape[2]], Mamba2(steps.shape[2] // group)
    skips = jnp.repeat(skips, value_dim // rule.side_by_side, axis=1).reshape(heads, group, value_dim)
    parameters = Parameters(filters, jnp.broadcast_to(bias, filters.shape[1:]), skips)
    gates = -speeds * steps, steps
    result, matrices = _recur(rule, stream, parameters, gates, states.matrices, route, backend)
    return _own(result, route), States(matrices, tails)


def _recur(
    rule: Rule,
    stream: Stream,
    parameters: Parameters,
    gates: tuple[jax.Array, jax.Array],
    matrices: jax.Array,
    route: Route,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """`gates` are the log-decays and the rates."""
    (_, heads, group, key_dim, _), (filters, bias, skips) = matrices.shape, parameters

    def by_value(part: jax.Array) -> jax.Array:
        return part.reshape(len(part), heads, group, -1)

    log_decays, rates = map(by_value, gates)
    if backend == Backend.PALLAS:
        return pallas.recur(stream, parameters, log_decays, rates, matrices, route.segments, rule)
    mixed = stream.convolved(filters)
    mixed = activate(mixed if bias is None else mixed + bias)
    queries, keys, values = jnp.split(mixed, [key_dim, 2 * key_dim], axis=2)
    queries, keys = by_tiles(partial(normed, rule), queries, keys)
    inputs, form = Inputs(queries, keys, by_value(values), log_decays, rates), _FORMS[backend]
    result, matrices = form.recur(inputs, matrices, route.segments, rule)
    # Padding may hold anything, and must give finite numbers.
    is_real = jnp.arange(len(result))[:, None, None, None] < route.segments.bounds[-1]
    return result if skips is None else result + jnp.where(is_real, inputs.values * skips, 0), matrices


def _own(stream: jax.Array, route: Route) -> jax.Array:
    return stream if route.own is None else stream[route.own]
