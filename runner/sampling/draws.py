"""Draws tokens from logits, without sorting them and without a random number for every token."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.runner.batching.batch import SampleBatch

_GROUP = 128  # divides most vocabularies, which then need no padding
_BLOCK_ROWS = 8  # Their logits stay in VMEM, or in a CPU's cache, while the filters pass over them.


class Draw(NamedTuple):
    tokens: jax.Array  # [rows, window]
    logits: jax.Array  # what they were drawn from, after the temperature and the filters


def apply_masks(logits: jax.Array, bits: jax.Array) -> jax.Array:
    """Bit i of word j allows token 32 j + i."""
    allowed = (bits[..., None] >> jnp.arange(32)) & 1
    return jnp.where(allowed.reshape(*bits.shape[:-1], -1)[..., : logits.shape[-1]], logits, -jnp.inf)


def draw(logits: jax.Array, positions: jax.Array, batch: SampleBatch) -> Draw:
    """The noise depends only on the request's seed and the position, never on the batch around it."""

    def draw_in_blocks() -> Draw:
        rows = math.gcd(len(logits), _BLOCK_ROWS)
        blocks = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), (logits, positions, batch))
        drawn = lax.map(lambda block: _draw_block(*block), blocks)
        return Draw(drawn.tokens.reshape(positions.shape), drawn.logits.reshape(logits.shape))

    return lax.cond((batch.temperature > 0).any(), draw_in_blocks, lambda: Draw(best(logits), logits))


def _draw_block(logits: jax.Array, positions: jax.Array, batch: SampleBatch) -> Draw:
    random = (batch.temperature > 0)[:, None]
    scaled = logits / jnp.where(random, batch.temperature[:, None], 1)[..., None]
    kept = jnp.where(random[..., None], _filter(scaled, batch), scaled)
    drawn = jax.vmap(jax.vmap(_gumbel_draw, (0, None, 0)))(kept, batch.seeds, positions)
    return Draw(jnp.where(random, drawn, best(logits)), kept)


def best(scores: jax.Array) -> jax.Array:
    """An argmax that looks for the best group first, since a CPU vectorizes a maximum but not an argmax."""
    groups = _in_groups(scores.astype(jnp.float32))
    group = groups.max(axis=-1).argmax(axis=-1)
    members = jnp.take_along_axis(groups, group[..., None, None], axis=-2, mode="clip")[..., 0, :]
    return group * _GROUP + members.argmax(axis=-1)


def _in_groups(scores: jax.Array) -> jax.Array:
    *leading, size = scores.shape
    padding = [(0, 0)] * len(leading) + [(0, -size % _GROUP)]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*leading, -1, _GROUP)


def _filter(logits: jax.Array, batch: SampleBatch) -> jax.Array:
    """min_p, then top-k, then top-p, as in vLLM. Tokens that tie with the last one kept are kept too."""
    top_k, top_p, min_p = (option[:, None, None] for option in (batch.top_k, batch.top_p, batch.min_p))
    highest = logits.max(axis=-1, keepdims=True)

    def by_count(logits: jax.Array) -> jax.Array:
        return jnp.where(top_k > 0, _keep_best(logits, jnp.float32(1), top_k), logits)

    def by_mass(logits: jax.Array) -> jax.Array:
        mass = jnp.exp(logits - highest)
        return jnp.where(top_p < 1, _keep_best(logits, mass, top_p * mass.sum(-1, keepdims=True)), logits)

    logits = jnp.where(logits - highest >= jnp.log(min_p), logits, -jnp.inf)
    logits = lax.cond((top_k > 0).any(), by_count, lambda logits: logits, logits)
    return lax.cond((top_p < 1).any(), by_mass, lambda logits: logits, logits)


def _keep_best(logits: jax.Array, weights: jax.Array, enough: jax.Array) -> jax.Array:
    """Keep the fewest of the best logits whose weights add up to `enough`, and at least one.

    The highest threshold that leaves enough is found one bit at a time.
    """
    sign = jnp.uint32(1 << 31)
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    ordered = jnp.where(bits >= sign, ~bits, bits | sign)

    def refine(bit: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (sign >> bit.astype(jnp.uint32))
        left = jnp.where(ordered >= higher, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where((left >= enough) & (left > 0), higher, threshold)

    threshold = lax.fori_loop(0, 32, refine, jnp.zeros_like(ordered[..., :1]))
    return jnp.where(ordered >= threshold, logits, -jnp.inf)


def _gumbel_draw(logits: jax.Array, seed: jax.Array, position: jax.Array) -> jax.Array:
    """Draws a group of tokens by its total probability, and then a token from that group."""
    groups = _in_groups(logits)
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    noise = jax.random.gumbel(key, (len(groups) + _GROUP,))
    group = jnp.argmax(jnp.log(jnp.exp(groups - logits.max()).sum(axis=1)) + noise[_GROUP:])
    return jnp.minimum(group * _GROUP + jnp.argmax(groups[group] + noise[:_GROUP]), len(logits) - 1)
