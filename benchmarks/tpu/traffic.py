"""The HBM bytes that the Pallas attention kernels move. XLA's cost analysis can't see inside them."""

import math
from collections.abc import Iterator, Sequence

import jax
from jax import pallas as pl

from podline.kernels.attention.pages import PageShape, unpack
from podline.kernels.attention.pallas_blocks import Shaped, choose_blocks, operand_widths
from podline.kernels.attention.pallas_store import tilings

# For each row, the tokens that it has cached and the tokens that are new.
Spans = Sequence[tuple[int, int]]


def hbm_bytes(
    queries: Shaped,
    page: PageShape,
    spans: Spans,
    *,
    window: int | None = None,
    latent_dim: int | None = None,
    stores: bool = True,
) -> int:
    """What one layer's calls read and write on one device, from their block specs and copies.

    `queries` are [tokens, heads, head_dim] with the step's padding, and `page` is that of `describe_page`.
    For latent attention, `head_dim` is the page's width and `latent_dim` is as stored. The page tables and
    runs, which go to scalar memory, are left out. Blocks depend on the chip, so call this under its mesh.
    """
    pools = [leaf.update(shape=(1, *leaf.shape)) for leaf in jax.tree.leaves(page)]
    tokens, heads, key_dim = queries.shape
    page_size = unpack(page)[0].shape[1]
    position_bytes = sum(pool.size * pool.dtype.itemsize for pool in pools) // page_size

    blocks = choose_blocks(queries, pools[0], latent_dim)
    line_bytes = sum(operand_widths(key_dim, latent_dim)) * queries.dtype.itemsize
    total = _round_up(tokens, blocks.tokens) * heads * line_bytes
    copy_tokens = math.gcd(page_size, blocks.context)
    for first, stop in _runs(spans, blocks.tokens):
        earliest = max(first - window + 1, 0) if window else 0
        total += (_round_up(stop, copy_tokens) - earliest // copy_tokens * copy_tokens) * position_bytes

    for pool, tiling in zip(pools if stores else [], tilings(pools[0]), strict=False):
        block_tokens, size = tiling.block_tokens(pool, tokens), tiling.size
        tiles = _round_up(tokens, block_tokens) // size
        for first, stop in _runs(spans, block_tokens):
            touched, filled = pl.cdiv(stop, size) - first // size, max(stop // size - pl.cdiv(first, size), 0)
            tiles += 2 * touched - filled  # A tile that is only partly new is read first.
        total += tiles * tiling.tile_bytes(pool)
    return total


def _runs(spans: Spans, block_tokens: int) -> Iterator[tuple[int, int]]:
    """The range of positions of each stretch of a row within a block."""
    token = 0
    for position, new in spans:
        end = token + new
        while count := min(end - token, block_tokens - token % block_tokens):
            yield position, position + count
            token, position = token + count, position + count


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
