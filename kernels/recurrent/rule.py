"""The rules by which one head's state moves on, as both the plain and the Pallas form compute them.

For each token the state decays, and then moves what it holds for the key towards the value, by the rate:

    state *= exp(log_decay);  state += outer(key, rate * (value - key @ state));  result = query @ state

That is the gated delta rule. Kimi's has a decay for each row of the state, and Mamba-2 leaves out
`key @ state`. Here a token is a line of each operand, and decays and rates fill their lines.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A segment this short, such as a decode row, goes token by token.
MOST_STEPS = 16
_L2_EPS = 1e-6

_Advanced = tuple[jax.Array, jax.Array]  # the result and the next state
_Gates = tuple[jax.Array, jax.Array]  # log-decays and rates


class Inputs(NamedTuple):
    """Of a stream, in float32."""

    queries: jax.Array  # [tokens, key_heads, key_dim]
    keys: jax.Array
    values: jax.Array  # [tokens, key_heads, values_per_key, value_dim]
    log_decays: jax.Array  # [tokens, key_heads, values_per_key, one for each equal run of a line]
    rates: jax.Array


def _spread(gate: jax.Array, width: int) -> jax.Array:
    """A kernel can't spread one number over both axes of a tile, so each stands in all of its lanes."""
    return gate.repeat(max(width // gate.shape[3], 1), axis=3)


@dataclass(frozen=True)
class GatedDelta:
    name: ClassVar[str] = "gated_delta_rule"

    def spread(self, log_decays: jax.Array, rates: jax.Array, width: int) -> _Gates:
        return _spread(log_decays, width), _spread(rates, width)

    def step(self, state: jax.Array, token: Inputs) -> _Advanced:
        """A TPU's matrix unit would take longer to load the state than this."""
        return _correct(state * jnp.exp(token.log_decays), token)

    def chunk(self, state: jax.Array, tokens: Inputs) -> _Advanced:
        """The same for many tokens at once, by matmuls. One that is all zeros changes nothing."""
        queries, keys, values, log_decays, rates = tokens
        so_far, between = _decays_between(log_decays[:, :1])
        # Each token's correction depends on those before it, through a triangular system.
        overlaps = rates[:, :1] * between * _products(keys, keys)
        surprises = rates * (values - jnp.exp(so_far) * _matmul(keys, state))
        corrections = _matmul(_invert(overlaps), surprises)
        attention = between * _products(queries, keys)
        result = jnp.exp(so_far) * _matmul(queries, state) + _matmul(attention, corrections)
        whole = log_decays.sum(axis=0, keepdims=True)
        lasting = jnp.exp(jnp.minimum(whole - so_far, 0)) * corrections
        return result, jnp.exp(whole) * state + _outer_sum(keys, lasting)


@dataclass(frozen=True)
class KimiDelta:
    name: ClassVar[str] = "kimi_delta_rule"

    def spread(self, log_decays: jax.Array, rates: jax.Array, width: int) -> _Gates:
        return log_decays, _spread(rates, width)

    def step(self, state: jax.Array, token: Inputs) -> _Advanced:
        return _correct(state * _columns(jnp.exp(token.log_decays), state), token)

    def chunk(self, state: jax.Array, tokens: Inputs) -> _Advanced:
        """Two tokens' decay is split where their blocks meet, so that neither factor can overflow."""
        queries, keys, values, log_decays, rates = tokens
        later, earlier = _places(len(keys))
        overlaps = jnp.zeros(later.shape, jnp.float32)
        attention = jnp.where(later == earlier, (queries * keys).sum(axis=1, keepdims=True), 0)
        for level in range((len(keys) - 1).bit_length()):
            # A block's second half decays from its start, and its first half up to its end.
            towards_middle = jnp.where(earlier <= later, later >> level, ~later >> level) & 1 == 1
            fading = _decayed(((later ^ earlier) >> level == 0) & towards_middle, log_decays)
            overlaps += _corners(_products(keys * fading, keys * fading), level)
            attention += _corners(_products(queries * fading, keys * fading), level)
        so_far = _decayed(earlier <= later, log_decays)
        surprises = rates * (values - _matmul(keys * so_far, state))
        corrections = _matmul(_invert(rates[:, :1] * overlaps), surprises)
        result = _matmul(queries * so_far, state) + _matmul(attention, corrections)
        whole = _columns(jnp.exp(log_decays.sum(axis=0, keepdims=True)), state)
        return result, whole * state + _outer_sum(keys * _decayed(earlier > later, log_decays), corrections)


@dataclass(frozen=True)
class Mamba2:
    """Its heads are narrow, so several lie side by side in one state, each with its own decay and rate."""

    name: ClassVar[str] = "mamba2_rule"

    side_by_side: int

    def spread(self, log_decays: jax.Array, rates: jax.Array, width: int) -> _Gates:
        return _spread(log_decays, width), _spread(rates, width)

    def step(self, state: jax.Array, token: Inputs) -> _Advanced:
        return _add(state * jnp.exp(token.log_decays), token, token.values)

    def chunk(self, state: jax.Array, tokens: Inputs) -> _Advanced:
        queries, keys, values, log_decays, rates = tokens
        (later, earlier), products, added = _places(len(keys)), _products(queries, keys), rates * values
        result = _decayed(earlier <= later, log_decays) * _matmul(queries, state)
        lanes, width = lax.broadcasted_iota(jnp.int32, values.shape, 1), values.shape[1] // self.side_by_side
        for first in range(0, values.shape[1], width):
            own = jnp.where(lanes == first, log_decays, 0).sum(axis=1, keepdims=True)
            is_own = (first <= lanes) & (lanes < first + width)
            result += _matmul(_decays_between(own)[1] * products, jnp.where(is_own, added, 0))
        whole = jnp.exp(log_decays.sum(axis=0, keepdims=True))
        return result, whole * state + _outer_sum(keys, _decayed(earlier > later, log_decays) * added)


Rule = GatedDelta | KimiDelta | Mamba2


def activate(convolved: jax.Array) -> jax.Array:
    """SiLU, in operations that an older Mosaic can check."""
    return convolved / (1 + jnp.exp(-convolved))


def normed(rule: Rule, queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The delta rules take unit vectors."""
    if isinstance(rule, Mamba2):
        return queries, keys
    return _unit(queries) * queries.shape[-1] ** -0.5, _unit(keys)


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * lax.rsqrt(jnp.sum(vectors * vectors, axis=-1, keepdims=True) + _L2_EPS)


def only(is_own: jax.Array, tokens: Inputs) -> Inputs:
    """Zeros for the tokens that the column `is_own` doesn't mark."""
    return Inputs(*(jnp.where(is_own, part, 0) for part in tokens))


def _correct(state: jax.Array, token: Inputs) -> _Advanced:
    held = (_columns(token.keys, state) * state).sum(axis=0, keepdims=True)
    return _add(state, token, token.values - held)


def _add(state: jax.Array, token: Inputs, values: jax.Array) -> _Advanced:
    state += _columns(token.keys, state) * (token.rates * values)
    return (_columns(token.queries, state) * state).sum(axis=0, keepdims=True), state


def _columns(line: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.broadcast_to(line, state.shape[::-1]).T


def _places(tokens: int) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each place in a matrix over pairs of tokens."""
    later, earlier = (lax.broadcasted_iota(jnp.int32, (tokens, tokens), axis) for axis in (0, 1))
    return later, earlier


def _decays_between(column: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums of these log-decays up to each token, and the decay from each token to each later one."""
    later, earlier = _places(len(column))
    across = jnp.where(later <= earlier, column, 0).sum(axis=0, keepdims=True)
    so_far = jnp.where(later == earlier, across, 0).sum(axis=1, keepdims=True)
    return so_far, jnp.exp(jnp.where(later >= earlier, so_far - across, -jnp.inf))


def _decayed(spans: jax.Array, log_decays: jax.Array) -> jax.Array:
    """For each token, the decay over the tokens that its row of `spans` marks."""
    return jnp.exp(_matmul(jnp.where(spans, 1.0, 0.0), log_decays))


def _corners(matrix: jax.Array, level: int) -> jax.Array:
    """The lower left quarter of each block on the diagonal that has 2 << level rows."""
    row, column = _places(len(matrix))
    return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0)


def _invert(lower: jax.Array) -> jax.Array:
    """The identity plus what lies below the diagonal, by blocks that double.

    A series of its powers would be shorter, but cancels catastrophically when a key repeats.
    """
    row, column = _places(len(lower))
    inverse = jnp.where(row == column, 1.0, -_corners(lower, 0))
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, _corners(lower, level)), inverse)
    return inverse


_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul, _products = partial(_einsum, "ij,jk->ik"), partial(_einsum, "ik,jk->ij")
_outer_sum = partial(_einsum, "ik,iv->kv")
