"""How a step's tokens are divided among its requests."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rows(NamedTuple):
    """Row r owns tokens `bounds[r]:bounds[r + 1]`, the last of a sequence of `lengths[r]` tokens.

    Every array is int32. Rows from `count` on are empty, and tokens from `bounds[count]` on are padding.
    """

    count: jax.Array  # type: ignore[assignment]  # [1]
    bounds: jax.Array  # [max_rows + 1]
    lengths: jax.Array  # [max_rows]
    slots: jax.Array  # [max_rows]: the line of `page_tables` that each row uses
    page_tables: jax.Array  # [slots, pages_per_slot]


def locate_tokens(rows: Rows, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each token's row, and its position in that row's sequence. The row of padding is `rows.count`."""
    token = jnp.arange(tokens)
    is_live = jnp.arange(len(rows.lengths)) < rows.count
    row = jnp.sum(is_live & (rows.bounds[1:] <= token[:, None]), axis=1)
    return row, rows.lengths[row] - (rows.bounds[row + 1] - token)


def rows_within(rows: Rows, first: jax.Array, tokens: int) -> Rows:
    """The same rows, with only their part of a run of the step's tokens. Some may then be empty."""
    starts, ends = rows.bounds[:-1], rows.bounds[1:]
    lengths = rows.lengths - (ends - jnp.clip(first + tokens, starts, ends))
    return rows._replace(bounds=(rows.bounds - first).clip(0, tokens), lengths=lengths)
