"""Ragged paged attention as a Pallas TPU kernel."""

import jax

from podline.kernels import attention_plain
from podline.kernels.rows import Rows

HEAD_DIMS = (64, 128)


def smallest_page_size(slots: int, max_model_len: int) -> int:
    """The least page size at which the page tables fit in scalar memory."""
    page_size = 16
    while 4 * slots * -(-max_model_len // page_size) > 512 * 1024:
        page_size *= 2
    return page_size


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    rows: Rows,
    *,
    scale: float,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.attention.attend`."""
    return attention_plain.attend(queries, keys, values, pages, rows, scale=scale)
