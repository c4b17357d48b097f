"""MPNet's attention, which adds a learnt number to each score by how far apart the two tokens are.

The paged kernels take no such bias. A text lies within one step, so the image encoders' attention serves.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from podline.kernels.attention.rows import Rows, locate_tokens
from podline.runner.vision.layers import attend

_BLOCK_TOKENS = 128
# The least distance in each bucket of one direction: eight exact ones, and then two for each doubling.
_NEAREST = np.array([*range(8), *(math.ceil(8 * 2 ** (step / 2)) for step in range(8))], np.int32)
_FURTHEST = np.append(_NEAREST[1:] - 1, np.iinfo(np.int32).max)


def attend_by_distance(projected: jax.Array, rows: Rows, table: jax.Array) -> jax.Array:
    """`projected` is [tokens, 3 * heads, head_dim], and `table` is [DISTANCE_BUCKETS, heads]."""
    tokens, heads = len(projected), table.shape[1]
    size = min(tokens, _BLOCK_TOKENS)
    row = locate_tokens(rows, tokens)[0]
    spans = jnp.where((row < rows.count)[:, None], rows.bounds[row[:, None] + jnp.arange(2)], 0)
    # A weight of zero would spread a NaN from padding or from another request.
    keys_and_values = jnp.nan_to_num(projected[:, heads:]).reshape(tokens, -1)
    queries, keys_and_values, spans = (
        jnp.pad(part, [(0, -tokens % size)] + [(0, 0)] * (part.ndim - 1))
        for part in (projected[:, :heads], keys_and_values, spans)
    )

    def attend_block(block: tuple[jax.Array, ...]) -> jax.Array:
        own, own_spans, places = block
        return attend(
            own, keys_and_values, own_spans, lambda seen: distance_bias(seen - places[:, None], table)
        )

    blocks = (part.reshape(-1, size, *part.shape[1:]) for part in (queries, spans, jnp.arange(len(spans))))
    return lax.map(attend_block, tuple(blocks)).reshape(queries.shape)[:tokens]


def distance_bias(offsets: jax.Array, table: jax.Array) -> jax.Array:
    """The table's second half is for keys after the query. A matmul is a TPU's quick way to look it up."""
    distance, is_later = jnp.abs(offsets)[..., None], (offsets > 0)[..., None]
    fits = (distance >= _NEAREST) & (distance <= _FURTHEST)
    chosen = jnp.concatenate([fits & ~is_later, fits & is_later], axis=-1)
    return jnp.einsum("qkb,bh->hqk", chosen.astype(table.dtype), table, precision="highest")
