"""Ragged paged attention: prefill and decode rows in one call, with grouped query heads."""

from collections.abc import Callable

import jax

from podline.kernels import attention_native, attention_pallas, attention_plain
from podline.kernels.backend import Backend
from podline.kernels.rows import Rows


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    rows: Rows,
    *,
    scale: float,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Store the new keys and values in `pages`, and attend causally over each row's sequence.

    queries       [tokens, heads, head_dim]
    keys, values  [tokens, kv_heads, head_dim]
    pages         [pages, kv_heads, page_size, 2 * head_dim], updated in place when donated

    Returns the result, shaped and typed like `queries` and zero for padding, and the pages.
    The order of the numbers within one head's page is the backend's own. A row sees what the other
    rows of the same call store, since requests with a common prefix can share pages from their first step.
    """
    forms: dict[Backend, Callable[..., tuple[jax.Array, jax.Array]]] = {
        Backend.PLAIN: attention_plain.attend,
        Backend.PALLAS: attention_pallas.attend,
        Backend.NATIVE: attention_native.attend,
    }
    return forms[backend](queries, keys, values, pages, rows, scale=scale)
