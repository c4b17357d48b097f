"""Attention over picks on a TPU, where its kernels can't copy single positions.

XLA can, but each token's picks then pass through HBM three times. So a row whose tokens share their context,
or whose context is short, has all of it streamed through the dense kernel, behind a mask of the picks.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.attention import pallas as dense
from podline.kernels.attention.pages import Pages, unpack
from podline.kernels.attention.pallas_blocks import LANES, MASK_TOKENS, aligned_slice
from podline.kernels.attention.rows import Rows, locate_tokens
from podline.kernels.sparse import plain
from podline.kernels.sparse.pallas_top_k import TILE_POSITIONS

_GATHERED_COST = 4  # of an entry, in streamed ones
_MOST_SCORES = 1 << 19  # of a token, over its heads. Beyond that, multiplying takes longer than gathering.


def read_entries(
    queries: jax.Array, pages: Pages, rows: Rows, picks: jax.Array, *, rate: int = 1, **options: Any
) -> plain.Partial:
    """See `podline.kernels.sparse.plain.read_entries`."""
    (tokens, heads, _), longest = queries.shape, rows.page_tables.shape[1] * unpack(pages)[0].shape[2]
    room = pl.align_to(min(longest, _MOST_SCORES // heads), TILE_POSITIONS)
    worth = _GATHERED_COST * picks.shape[1] * jnp.minimum(jnp.diff(rows.bounds), room)
    is_streamed = (rows.lengths // rate <= jnp.minimum(worth, room)) & (jnp.arange(len(worth)) < rows.count)
    streamed = rows._replace(lengths=jnp.where(is_streamed, rows.lengths, 0))
    row = locate_tokens(rows, tokens)[0]
    gathered = plain.read_entries(queries, pages, rows, picks, wanted=~is_streamed[row], rate=rate, **options)
    # A token that sees nothing keeps its empty result, since the kernel reads at least one entry.
    seen = jnp.where(is_streamed[row], plain.entries_seen(rows, tokens, rate), 0)

    def stream() -> plain.Partial:
        masks, is_own = _masks(picks, seen, room), seen[:, None] > 0
        result, totals = dense.read_in_part(queries, pages, streamed, masks=masks, rate=rate, **options)
        return jnp.where(is_own[..., None], result, gathered[0]), jnp.where(is_own, totals, gathered[1])

    return lax.cond(is_streamed.any(), stream, lambda: gathered)


@partial(jax.jit, static_argnames="room")
def _masks(picks: jax.Array, seen: jax.Array, room: int) -> jax.Array:
    """As `read_in_part` takes them."""
    picks = jnp.where(picks < seen[:, None], picks, -1)
    picks = jnp.pad(picks, [(0, -len(picks) % MASK_TOKENS), (0, -picks.shape[1] % LANES)], constant_values=-1)
    farthest = jnp.pad(seen, (0, -len(seen) % MASK_TOKENS)).reshape(-1, MASK_TOKENS).max(axis=1)
    return pl.pallas_call(
        _mark_picks,
        out_shape=jax.ShapeDtypeStruct((len(farthest), room // LANES, LANES), jnp.int32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(farthest),),
            in_specs=[pl.BlockSpec((MASK_TOKENS, picks.shape[1]), lambda word, _: (word, 0))],
            out_specs=pl.BlockSpec((None, room // LANES, LANES), lambda word, _: (word, 0, 0)),
        ),
        name="mark_picks",
    )(pl.cdiv(farthest, TILE_POSITIONS), picks)


def _mark_picks(tiles: jax.Ref, picks: jax.Ref, words: jax.Ref) -> None:
    """A pick's row times its lane, each one-hot, is its place."""
    places = lax.broadcasted_iota(jnp.int32, (LANES, picks.shape[1]), 0)
    words[...] = jnp.zeros(words.shape, jnp.int32)

    @pl.loop(0, tiles[pl.program_id(0)])
    def mark_tile(tile: jax.Array) -> None:
        @pl.loop(0, MASK_TOKENS)
        def mark_token(token: jax.Array) -> None:
            own = jnp.broadcast_to(picks[pl.ds(token, 1)], places.shape) - tile * TILE_POSITIONS
            hot = (
                jnp.where(part == places, 1.0, 0.0)
                for part in (own >> LANES.bit_length() - 1, own & LANES - 1)
            )
            marks = jnp.einsum("rp,lp->rl", *hot, precision=lax.Precision.DEFAULT)
            words[aligned_slice(tile, LANES)] |= marks.astype(jnp.int32) << token
