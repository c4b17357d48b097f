"""How a step's tokens are divided among its requests."""

from typing import NamedTuple

import jax


class Rows(NamedTuple):
    """Row r owns tokens `bounds[r]:bounds[r + 1]`, the last of a sequence of `lengths[r]` tokens.

    Every array is int32. Rows from `count` on are empty, and tokens from `bounds[count]` on are padding.
    """

    count: jax.Array  # type: ignore[assignment]  # [1]
    bounds: jax.Array  # [max_rows + 1]
    lengths: jax.Array  # [max_rows]
    slots: jax.Array  # [max_rows]: the line of `page_tables` that each row uses
    page_tables: jax.Array  # [slots, pages_per_slot]
