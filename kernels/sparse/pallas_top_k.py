"""An exact top-k within a Pallas TPU kernel, over scores that never leave VMEM.

Scores become integers of the same order. The least one that is picked is found a bit at a time, by counting.
The positions that reach it are then packed by matmuls, since a TPU's vector unit can't scatter.

`scores` is always [tokens, rows, 128], with a token's positions row after row.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention.pallas_blocks import LANES, aligned_slice

TILE_POSITIONS = LANES * LANES

_UNSEEN, _CERTAIN = -(2**31), 2**31 - 1
_LARGEST = float(jnp.finfo(jnp.float32).max)


class Choice(NamedTuple):
    """See `podline.kernels.sparse.pick`."""

    count: int  # type: ignore[assignment]
    block: int  # a power of two, up to 128
    latest: int


def write_best(scores: jax.Ref, seen: jax.Ref, tiles: jax.Array, picks: jax.Ref, choice: Choice) -> None:
    """Takes the bits of float32 `scores`, and overwrites them. Only their first `tiles` are read.

    seen   [tokens, 1, 128]: how many positions each token has, in every lane
    picks  [tokens, rows, 128], which get the picks from the earliest on. The rest is left as it was.
    """
    tokens = scores.shape[0]

    @pl.loop(0, tokens)
    def rank_token(token: jax.Array) -> None:
        @pl.loop(0, tiles)
        def rank_tile(tile: jax.Array) -> None:
            own = token, aligned_slice(tile, LANES)
            scores[own] = _ranks(scores[own], tile, seen[token], choice)

    def count_from(least: jax.Array) -> jax.Array:
        def add_tile(tile: jax.Array, counts: jax.Array) -> jax.Array:
            ranks = scores[:, aligned_slice(tile, LANES)]
            return counts + jnp.where(ranks >= least, 1.0, 0.0).sum(axis=1, keepdims=True)

        counts = lax.fori_loop(0, tiles, add_tile, jnp.zeros(seen.shape, jnp.float32))
        return jnp.broadcast_to(counts.sum(axis=2, keepdims=True), seen.shape)

    def refine(place: jax.Array, least: jax.Array) -> jax.Array:
        higher = least + (1 << 31 - place)  # The first bit is the sign, and overflows to zero.
        return jnp.where(count_from(higher) >= choice.count, higher, least)

    least = lax.fori_loop(0, 32, refine, jnp.full(seen.shape, _UNSEEN, jnp.int32))
    better = jnp.where(least < _CERTAIN, count_from(least + 1), 0)
    ties = jnp.where(least > _UNSEEN, choice.count - better, 0)

    @partial(pl.run_scoped, bars=pltpu.VMEM(seen.shape, jnp.int32), room=pltpu.VMEM(seen.shape, jnp.float32))
    def pack(bars: jax.Ref, room: jax.Ref) -> None:
        bars[...], room[...] = least, ties

        @pl.loop(0, tokens)
        def pack_token(token: jax.Array) -> None:
            pack_tile = partial(_pack_tile, scores.at[token], picks.at[token], bars[token], choice.block)
            lax.fori_loop(0, tiles, pack_tile, (room[token], jnp.zeros((1, LANES), jnp.float32)))


def _ranks(bits: jax.Array, tile: jax.Array, seen: jax.Array, choice: Choice) -> jax.Array:
    """A block's rank stands at its first position."""
    rows, lanes = _places()
    position, scores = (
        tile * TILE_POSITIONS + rows * LANES + lanes,
        lax.bitcast_convert_type(bits, jnp.float32),
    )
    scores = jnp.where((scores != scores) | (scores == 0), 0, scores.clip(-_LARGEST, _LARGEST))
    scores = jnp.where(position < seen, scores, -jnp.inf)
    for level in range(choice.block.bit_length() - 1):
        scores = jnp.maximum(scores, pltpu.roll(scores, LANES - (1 << level), axis=1))
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    ranks = jnp.where(bits < 0, bits ^ _CERTAIN, bits)
    ranks = jnp.where(position + choice.latest * choice.block < seen, ranks, _CERTAIN)
    return jnp.where((position < seen) & (lanes & (choice.block - 1) == 0), ranks, _UNSEEN)


def _pack_tile(
    scores: jax.Ref,
    picks: jax.Ref,
    least: jax.Array,
    block: int,
    tile: jax.Array,
    carried: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Carries how many more of those that tie at `least` are picked, and how many picks there are."""
    (ties, taken), ranks, (rows, lanes) = carried, scores[aligned_slice(tile, LANES)], _places()
    in_row, before, after = _running_counts(ranks == least)
    is_picked = (ranks > least) | ((ranks == least) & (before + in_row <= ties))
    ties -= _down(after - before)
    in_row, before, after = _running_counts(is_picked)
    before, after, by_lane = before + taken, after + taken, in_row.T

    @pl.loop(0, picks.shape[0])
    def fill_line(line: jax.Array) -> None:
        # Each lane now stands for one pick, which looks for its row, and then for its place in the row.
        number = (line * LANES + lanes).astype(jnp.float32)
        is_its_row = (before <= number) & (number < after)
        nth = _down(jnp.where(is_its_row, number - before, 0))
        lane = _down(jnp.where(_count_product(by_lane, jnp.where(is_its_row, 1.0, 0.0)) <= nth, 1.0, 0.0))
        row = _down(jnp.where(is_its_row, rows.astype(jnp.float32) + 1, 0)) - 1
        position = tile * TILE_POSITIONS + (row * LANES + lane).astype(jnp.int32)
        own = pl.ds(line, 1)
        picks[own] = jnp.where(row >= 0, position >> (block.bit_length() - 1), picks[own])

    return ties, taken + _down(after - before)


def _running_counts(marks: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each place, the marks of its row up to it, those of the rows before, and those with its own row."""
    (rows, lanes), ones = _places(), jnp.where(marks, 1.0, 0.0)
    totals = jnp.broadcast_to(ones.sum(axis=1, keepdims=True), ones.shape)
    after = _count_product(jnp.where(lanes <= rows, 1.0, 0.0), totals)
    return _count_product(ones, jnp.where(rows <= lanes, 1.0, 0.0)), after - totals, after


def _count_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """One pass of the matrix unit is exact, since bfloat16 holds every count up to 256."""
    return jnp.dot(left, right, precision=lax.Precision.DEFAULT)


def _down(tile: jax.Array) -> jax.Array:
    return tile.sum(axis=0, keepdims=True)


def _places() -> tuple[jax.Array, jax.Array]:
    rows, lanes = (lax.broadcasted_iota(jnp.int32, (LANES, LANES), axis) for axis in (0, 1))
    return rows, lanes
