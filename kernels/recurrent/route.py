"""Which tokens a step's recurrent layers go through, and where they read and store states.

It is the same for all of those layers. Their *stream* has, for each row, the drafts that the last step
accepted and then the row's own tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from podline.kernels.attention.rows import Rows, locate_tokens

CHUNK = 64  # tokens of the stream. No segment crosses a multiple of it.
GO_ON = -1  # as a source: from the state that the segment before has left


class Segments(NamedTuple):
    """Segment s is tokens `bounds[s]:bounds[s + 1]` of the stream, all of one row, and is never empty."""

    chunk_bounds: jax.Array  # [chunks + 1]: chunk c holds segments `chunk_bounds[c]:chunk_bounds[c + 1]`
    bounds: jax.Array  # [stream + 1]
    sources: jax.Array  # [stream]: the state that it starts from, 0 for zeros, or GO_ON
    targets: jax.Array  # [stream]: where the state after it is stored, or 0 for nowhere


class Route(NamedTuple):
    """`taps` and `tails` index *lines* of inputs: those of every row's tail, and then the step's tokens."""

    segments: Segments
    own: jax.Array | None  # [tokens]: each one's place in the stream, if that isn't its own
    taps: jax.Array  # [stream, taps]
    tail_sources: jax.Array  # [rows]
    tail_targets: jax.Array  # [stores], out of range where nothing is stored
    tails: jax.Array  # [stores, taps - 1 + drafts]


def plan_route(
    rows: Rows,
    behind: jax.Array,
    unsettled: jax.Array,
    *,
    tokens: int,
    page_size: int,
    taps: int,
    drafts: int,
) -> Route:
    """A row's state lacks `behind[row]` tokens before the row, and is to lack its last `unsettled[row]`."""
    most_rows, tail = min(len(rows.lengths), tokens), taps - 1 + drafts
    is_live = jnp.arange(most_rows) < rows.count
    lengths, slots = rows.lengths[:most_rows], rows.slots[:most_rows]
    behind = jnp.where(is_live, behind[:most_rows], 0)
    starts = lengths - jnp.diff(rows.bounds[: most_rows + 1])
    firsts, settled = starts - behind, lengths - unsettled[:most_rows]

    def state_at(row: jax.Array, position: jax.Array) -> jax.Array:
        return jnp.where(position >= 0, rows.page_tables[slots[row], position // page_size], 0)

    def lines_at(row: jax.Array, position: jax.Array, count: int) -> jax.Array:
        row, positions = row[:, None], position[:, None] + jnp.arange(count)
        in_tail = row * tail + taps - 1 + positions - firsts[row]
        in_step = most_rows * tail + rows.bounds[row] + jnp.minimum(positions, lengths[row] - 1) - starts[row]
        return jnp.where(positions < starts[row], in_tail, in_step)

    size, added = tokens + most_rows * drafts, jnp.cumsum(behind)
    stream = rows._replace(bounds=rows.bounds[: most_rows + 1] + jnp.pad(added, (1, 0)), lengths=lengths)
    row, position = locate_tokens(stream, size)
    tail_sources = jnp.where(is_live, state_at(jnp.arange(most_rows), firsts - 1), 0)
    is_real, done = row < rows.count, position + 1
    stores = is_real & (done <= settled[row]) & ((done == settled[row]) | (done % page_size == 0))
    sources = jnp.where(position == firsts[row], tail_sources[row], GO_ON)
    targets = jnp.where(stores, state_at(row, position), 0)

    storing = _places_of(targets > 0, min(size, 2 * most_rows + size // page_size), size)
    return Route(
        _cut(sources, targets, is_real),
        jnp.arange(tokens) + added[locate_tokens(rows, tokens)[0]] if drafts else None,
        lines_at(row, done - taps, taps),
        tail_sources,
        jnp.where(storing < size, targets[storing], jnp.iinfo(jnp.int32).max),
        lines_at(row[storing], done[storing] + 1 - taps, tail),
    )


def _cut(sources: jax.Array, targets: jax.Array, is_real: jax.Array) -> Segments:
    size = len(sources)
    opens = is_real & ((sources != GO_ON) | (jnp.roll(targets, 1) > 0) | (jnp.arange(size) % CHUNK == 0))
    bounds = _places_of(opens, size + 1, is_real.sum())
    by_chunk = jnp.pad(opens, (0, -size % CHUNK)).reshape(-1, CHUNK).sum(axis=1)
    return Segments(jnp.pad(by_chunk.cumsum(), (1, 0)), bounds, sources[bounds[:-1]], targets[bounds[1:] - 1])


def _places_of(flags: jax.Array, count: int, fill: jax.Array | int) -> jax.Array:
    """Like `jnp.nonzero`, whose scatter a TPU would do one number at a time."""
    return jnp.minimum(jnp.sum(jnp.cumsum(flags) <= jnp.arange(count)[:, None], axis=1), fill)
