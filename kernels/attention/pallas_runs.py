"""Rows cut into runs: the units of work of the Pallas attention kernels.

A kernel's grid walks the tokens in blocks of one size, and a run is a stretch of one row within one block.
Runs depend only on `rows`, so XLA can compute them once for all the layers of a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import pallas as pl

from podline.kernels.attention.plain import locate_tokens
from podline.kernels.attention.rows import Rows


class Runs(NamedTuple):
    """Run r is tokens `bounds[r]:bounds[r + 1]`, and is never empty."""

    block_bounds: jax.Array  # [blocks + 1]: block b holds runs `block_bounds[b]:block_bounds[b + 1]`
    bounds: jax.Array  # [max_runs + 1]
    positions: jax.Array  # [max_runs]: of each run's first token
    ends: jax.Array  # [max_runs]: the first position that it doesn't see
    slots: jax.Array  # [max_runs]


def cut_rows(
    rows: Rows, blocks: int, block_tokens: int, *, tile: int | None = None, ahead: jax.Array | None = None
) -> Runs:
    """Cut the rows where a block starts and, with `tile`, at each position that is a multiple of it."""
    tokens, max_rows = blocks * block_tokens, len(rows.lengths)
    token = jnp.arange(tokens)
    row, position = locate_tokens(rows, tokens)
    starts_run = (token == rows.bounds[row]) | (token % block_tokens == 0)
    max_runs = max_rows + blocks
    if tile:
        starts_run |= position % tile == 0
        max_runs += max_rows + pl.cdiv(tokens, tile)
    is_live = row < rows.count
    runs_so_far = jnp.cumsum(starts_run & is_live)
    run = jnp.arange(min(max_runs, tokens) + 1)
    bounds = jnp.sum(is_live & (runs_so_far <= run[:, None]), axis=1)
    block_bounds = jnp.pad(runs_so_far[block_tokens - 1 :: block_tokens], (1, 0))
    firsts, lasts = bounds[:-1], bounds[1:] - 1
    ends = position[lasts] + 1
    if ahead is not None:
        ends = jnp.minimum(ends + ahead[lasts], rows.lengths[row[firsts]])
    return Runs(block_bounds, bounds, position[firsts], ends, rows.slots[row[firsts]])


def aligned_slice(index: jax.Array | int, size: int) -> pl.Slice:
    """Piece `index` of an axis divided into pieces of `size`, with the alignment known to the compiler."""
    return pl.ds(pl.multiple_of(index * size, size), size)  # type: ignore[arg-type]
