"""How the Pallas attention kernels divide their work: into blocks, and those into runs.

A kernel's grid walks the tokens in blocks of one size, chosen from the chip's vector memory (VMEM). A run is
a stretch of one row within one block. Runs depend only on `rows`, so XLA can compute them once for all the
layers of a step.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.typing import DTypeLike

from podline.kernels.attention.rows import Rows, locate_tokens
from podline.kernels.chip import vmem_bytes
from podline.kernels.invariance import is_invariant

Shaped = jax.Array | jax.ShapeDtypeStruct

LANES = 128

# Sixteen rows of bfloat16 fill a vector register. Copies and matmul operands start at multiples of it.
TILE = 16
MASK_TOKENS = 16  # that share a word of a mask

_MOST_BLOCK_TOKENS = 512
_MOST_CONTEXT_TOKENS = 4096
_HEADS_AT_ONCE = 8  # KV heads of decode rows, which are enough to hide each other's latencies


class Step(NamedTuple):
    """How much the inner loop takes at once: in some KV heads, query lines against context positions."""

    heads: int
    lines: int
    span: int


class Blocks(NamedTuple):
    tokens: int  # of queries, in one step of the grid
    context: int  # positions that are fetched together
    prefill: Step
    decode: Step
    abreast: int = 1  # decode rows that are taken at once, each with `prefill.span` positions


class Runs(NamedTuple):
    """Run r is tokens `bounds[r]:bounds[r + 1]`, and is never empty."""

    block_bounds: jax.Array  # [blocks + 1]: block b holds runs `block_bounds[b]:block_bounds[b + 1]`
    bounds: jax.Array  # [max_runs + 1]
    positions: jax.Array  # [max_runs]: of each run's first token
    ends: jax.Array  # [max_runs]: the first position that it doesn't see
    slots: jax.Array  # [max_runs]


def operand_widths(key_dim: int, latent_dim: int | None) -> tuple[int, int]:
    """The lanes of an entry that meet the queries, and those that meet the weights."""
    return max(key_dim, LANES), latent_dim or max(key_dim, LANES)


def choose_blocks(
    queries: Shaped, entries: Shaped, latent_dim: int | None = None, folds: int = 1, masked: int = 0
) -> Blocks:
    """Query blocks get up to a quarter of VMEM, and each of the two context buffers a thirty-second.

    `masked` is how many positions a mask has, if there is one.
    """
    tokens, heads, key_dim = queries.shape
    _, kv_heads, _, width = entries.shape
    key_width, value_width = operand_widths(key_dim, latent_dim)
    # Queries and results are double-buffered, and the softmax's state is float32.
    line_bytes = 2 * (key_width + value_width) * queries.dtype.itemsize + 4 * (2 * LANES + value_width)
    token_bytes = heads * line_bytes + 2 * 4 * masked // MASK_TOKENS
    block_tokens = block_size(tokens, min(_MOST_BLOCK_TOKENS, vmem_bytes() // 4 // token_bytes))
    position_bytes = kv_heads * width * entries.dtype.itemsize
    context = block_size(_MOST_CONTEXT_TOKENS, vmem_bytes() // 32 // position_bytes, LANES)

    group = heads // kv_heads

    def lines_within(limit: int) -> int:
        whole = group * (MASK_TOKENS if masked or is_invariant.value else block_tokens)
        return next(lines for lines in range(limit, 0, -TILE) if whole % lines == 0)

    # One head's matmuls overlap with another's softmax. Wide heads keep the matrix unit busy without that.
    prefill_heads, prefill_lines = (math.gcd(kv_heads, 2), 512) if key_width == LANES else (1, 256)
    prefill = Step(math.lcm(prefill_heads, folds), lines_within(prefill_lines), min(context, 512))
    if is_invariant.value:
        return Blocks(block_tokens, context, prefill, prefill)
    # A decode row fills little of a tile. It takes the smallest there is, and hides its latencies
    # behind all the heads and, where those are few, a long span.
    decode_span = block_size(min(context, 2048), (1 << 20) // (kv_heads * width), prefill.span)
    decode = Step(kv_heads, lines_within(group + -group % TILE), decode_span)
    abreast = 1 if masked else max(min(_HEADS_AT_ONCE // kv_heads, context // prefill.span), 1)
    return Blocks(block_tokens, context, prefill, decode, abreast)


def tile_positions(dtype: DTypeLike) -> int:
    """The fewest positions of a page's entries that a copy can address."""
    return 2 * TILE if jnp.dtype(dtype).itemsize == 1 else TILE


def block_size(tokens: int, limit: int, least: int = TILE) -> int:
    """The largest power of two within `limit`, but no more than `tokens` needs and no less than `least`."""
    return max(least, min(pl.next_power_of_2(tokens), pl.next_power_of_2(limit + 1) // 2))


def decoding_rows(rows: Rows) -> jax.Array:
    """How many rows of one token come before all others."""
    row = jnp.arange(len(rows.lengths))
    return jnp.where((row < rows.count) & (jnp.diff(rows.bounds) == 1), len(row), row).min()


def cut_rows(
    rows: Rows,
    blocks: int,
    block_tokens: int,
    *,
    tile: int | None = None,
    ahead: jax.Array | None = None,
    skipped: jax.Array | int = 0,
) -> Runs:
    """Cut the rows where a block starts and, with `tile`, at each position that is a multiple of it.

    The first `skipped` rows get no runs.
    """
    tokens, max_rows = blocks * block_tokens, len(rows.lengths)
    token = jnp.arange(tokens)
    row, position = locate_tokens(rows, tokens)
    starts_run = (token == rows.bounds[row]) | (token % block_tokens == 0)
    max_runs = max_rows + blocks
    if tile:
        starts_run |= position % tile == 0
        max_runs += max_rows + pl.cdiv(tokens, tile)
    is_live = row < rows.count
    runs_so_far = jnp.cumsum(starts_run & is_live & (row >= skipped))
    run = jnp.arange(min(max_runs, tokens) + 1)
    bounds = jnp.sum(is_live & (runs_so_far <= run[:, None]), axis=1)
    block_bounds = jnp.pad(runs_so_far[block_tokens - 1 :: block_tokens], (1, 0))
    firsts, lasts = bounds[:-1], bounds[1:] - 1
    ends = position[lasts] + 1
    if ahead is not None:
        ends = jnp.minimum(ends + ahead[lasts], rows.lengths[row[firsts]])
    return Runs(block_bounds, bounds, position[firsts], ends, rows.slots[row[firsts]])


def in_entries(runs: Runs, rate: int) -> Runs:
    """Where an entry stands for `rate` tokens. A run that has none reads one, as no stream may be empty."""
    return runs._replace(ends=jnp.maximum(runs.ends // rate, 1))


def aligned_slice(index: jax.Array | int, size: int) -> pl.Slice:
    """Piece `index` of an axis divided into pieces of `size`, with the alignment known to the compiler."""
    return pl.ds(pl.multiple_of(index * size, size), size)  # type: ignore[arg-type]
