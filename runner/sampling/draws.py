"""Draws tokens from logits, without sorting them and without a random number for every token.

Each shard has the logits of its own tokens, and only sums and candidates pass between the shards.
None passes within a conditional, where 7x can deadlock. So only a lone shard skips work by branching.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.invariance import sum_lines
from podline.runner.batching.batch import SampleBatch
from podline.runner.models.layers import TOKEN_GROUP
from podline.runner.sharding import DATA, MODEL, first_token, stack_shards, sum_shards

_BLOCK_ROWS = 8  # Their logits stay in VMEM, or in a CPU's cache, while the filters pass over them.


class Draw(NamedTuple):
    tokens: jax.Array  # [rows, window]
    logits: jax.Array  # what they were drawn from, after the temperature and the filters


def apply_masks(logits: jax.Array, bits: jax.Array) -> jax.Array:
    """Bit i of word j allows the shard's token 32 j + i."""
    allowed = (bits[..., None] >> jnp.arange(32)) & 1
    return jnp.where(allowed.reshape(*bits.shape[:-1], -1)[..., : logits.shape[-1]], logits, -jnp.inf)


def draw(logits: jax.Array, positions: jax.Array, batch: SampleBatch) -> Draw:
    """The noise depends only on the request's seed and the position, never on the batch or the layout."""

    if lax.axis_size(MODEL) > 1:  # All rows go at once, since each block would wait for its own collectives.
        return _draw_block(logits, positions, batch)

    def draw_in_blocks() -> Draw:
        rows = math.gcd(len(logits), _BLOCK_ROWS)
        blocks = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), (logits, positions, batch))
        drawn = lax.map(lambda block: _draw_block(*block), blocks)
        return Draw(drawn.tokens.reshape(positions.shape), drawn.logits.reshape(logits.shape))

    return lax.cond((batch.temperature > 0).any(), draw_in_blocks, lambda: Draw(best(logits), logits))


def best(scores: jax.Array) -> jax.Array:
    return _winner(*_own_best(scores))


def _own_best(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An argmax that looks for the best group first, since a CPU vectorizes a maximum but not an argmax."""
    groups = _in_groups(scores.astype(jnp.float32))
    highest = groups.max(axis=-1)
    group = highest.argmax(axis=-1)
    members = jnp.take_along_axis(groups, group[..., None, None], axis=-2, mode="clip")[..., 0, :]
    return highest.max(axis=-1), first_token(scores) + group * TOKEN_GROUP + members.argmax(axis=-1)


def logits_of(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    """From whichever shard has each."""
    local = tokens - first_token(logits)
    own = jnp.take_along_axis(logits, local[..., None], axis=-1, mode="clip")[..., 0]
    return sum_shards(jnp.where((local >= 0) & (local < logits.shape[-1]), own, 0))


def _winner(scores: jax.Array, candidates: jax.Array) -> jax.Array:
    """Of the shards' candidates. A tie goes to the lowest token, as it does within a shard."""
    offers = stack_shards(jnp.stack([lax.bitcast_convert_type(scores, jnp.int32), candidates]))
    shard = lax.bitcast_convert_type(offers[:, 0], jnp.float32).argmax(axis=0, keepdims=True)
    return jnp.take_along_axis(offers[:, 1], shard, axis=0, mode="clip")[0]


def _draw_block(logits: jax.Array, positions: jax.Array, batch: SampleBatch) -> Draw:
    random = (batch.temperature > 0)[:, None]
    scaled = logits / jnp.where(random, batch.temperature[:, None], 1)[..., None]
    highest = stack_shards(scaled.max(axis=-1, keepdims=True)).max(axis=0)
    kept = jnp.where(random[..., None], _filter(scaled, highest, batch), scaled)
    groups = _in_groups(kept)
    masses = sum_lines(jnp.exp(groups - highest[..., None]))[..., 0]
    offer = jax.vmap(jax.vmap(partial(_gumbel_draw, first_token(kept)), (0, 0, None, 0)))(
        groups, masses, batch.seeds, positions
    )
    scores, candidates = (jnp.where(random, *both) for both in zip(offer, _own_best(logits), strict=True))
    return Draw(_winner(scores, candidates), kept)


def _in_groups(scores: jax.Array) -> jax.Array:
    *leading, size = scores.shape
    padding = [(0, 0)] * len(leading) + [(0, -size % TOKEN_GROUP)]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*leading, -1, TOKEN_GROUP)


def _filter(logits: jax.Array, highest: jax.Array, batch: SampleBatch) -> jax.Array:
    """min_p, then top-k, then top-p, as in vLLM. Tokens that tie with the last one kept are kept too."""
    top_k, top_p, min_p = (option[:, None, None] for option in (batch.top_k, batch.top_p, batch.min_p))

    wanted = jnp.stack([(top_k > 0).any(), (top_p < 1).any()])
    if lax.axis_size(MODEL) > 1 and lax.axis_size(DATA) > 1:  # Every device runs the same collectives.
        wanted = lax.psum(wanted.astype(jnp.int32), DATA) > 0

    def by_count(logits: jax.Array) -> jax.Array:
        return jnp.where(top_k > 0, _keep_best(logits, jnp.float32(1), top_k, wanted[0]), logits)

    def by_mass(logits: jax.Array) -> jax.Array:
        mass = jnp.exp(logits - highest)
        enough = top_p * sum_shards(sum_lines(mass))
        return jnp.where(top_p < 1, _keep_best(logits, mass, enough, wanted[1]), logits)

    logits = jnp.where(logits - highest >= jnp.log(min_p), logits, -jnp.inf)
    if lax.axis_size(MODEL) > 1:
        return by_mass(by_count(logits))
    logits = lax.cond(wanted[0], by_count, lambda logits: logits, logits)
    return lax.cond(wanted[1], by_mass, lambda logits: logits, logits)


def _keep_best(logits: jax.Array, weights: jax.Array, enough: jax.Array, is_wanted: jax.Array) -> jax.Array:
    """Keep the fewest of the best logits whose weights add up to `enough`, and at least one.

    The highest threshold that leaves enough is found a digit at a time. Shards take two bits for a digit,
    which is half the collectives. A search that no row wants starts past its last digit.
    """
    sign, width = jnp.uint32(1 << 31), 1 if lax.axis_size(MODEL) == 1 else 2
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    ordered = jnp.where(bits >= sign, ~bits, bits | sign)

    add = (
        sum_lines if weights.ndim else partial(jnp.sum, axis=-1, keepdims=True)
    )  # Counts are exact in any order.

    def refine(place: jax.Array, threshold: jax.Array) -> jax.Array:
        shift = (32 - width * (place + 1)).astype(jnp.uint32)
        higher = [threshold | (jnp.uint32(digit) << shift) for digit in range(1, 1 << width)]
        sums = [add(jnp.where(ordered >= each, weights, 0)) for each in higher]
        left = sum_shards(jnp.stack(sums))
        return jnp.where((left >= enough) & (left > 0), jnp.stack(higher), threshold).max(axis=0)

    _, threshold = lax.while_loop(
        lambda search: search[0] < 32 // width,
        lambda search: (search[0] + 1, refine(*search)),
        (jnp.where(is_wanted, 0, 32 // width), jnp.zeros_like(ordered[..., :1])),
    )
    return jnp.where(ordered >= threshold, logits, -jnp.inf)


def _gumbel_draw(
    first: jax.Array, groups: jax.Array, masses: jax.Array, seed: jax.Array, position: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The shard's best score and candidate. It draws a group by its total probability, and then a token."""
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    noise = jax.random.gumbel(key, (TOKEN_GROUP + lax.axis_size(MODEL) * len(groups),))
    own_noise = lax.dynamic_slice_in_dim(noise, TOKEN_GROUP + first // TOKEN_GROUP, len(groups))
    scores = jnp.log(masses) + own_noise
    group = scores.argmax()
    return scores[group], first + group * TOKEN_GROUP + jnp.argmax(groups[group] + noise[:TOKEN_GROUP])
