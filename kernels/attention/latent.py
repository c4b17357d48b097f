"""Multi-head latent attention in its absorbed form.

It has one KV head, whose key is a latent and a RoPE key side by side, and whose value is the latent.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from podline.kernels.attention import native, pallas, plain
from podline.kernels.attention.pages import Pages, PageShape, page_shape
from podline.kernels.attention.pallas_blocks import LANES
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend


def describe_latent_page(
    page_size: int, latent_dim: int, rope_dim: int, dtype: DTypeLike, backend: Backend
) -> PageShape:
    """One page of one layer, like `podline.kernels.attention.describe_page` with one head."""
    return page_shape(
        1, page_size, stored_width(latent_dim, backend) + stored_width(rope_dim, backend), dtype
    )


def attend_latent(
    queries: jax.Array,
    rope_queries: jax.Array,
    latents: jax.Array,
    rope_keys: jax.Array,
    pages: Pages,
    rows: Rows,
    *,
    scale: float,
    backend: Backend,
    read: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array, Pages]:
    """Store the new latents and RoPE keys in `pages`, and attend causally over each row's sequence.

    queries       [tokens, heads, latent_dim], with the key's up-projection absorbed
    rope_queries  [tokens, heads, rope_dim]
    latents       [tokens, latent_dim]
    rope_keys     [tokens, rope_dim]
    read          takes the place of the backend's own, which reads every position

    Returns weighted sums of latents, shaped and typed like `queries` and zero for padding, and the pages.
    """
    form, latent_dim = pallas if backend == Backend.PALLAS else plain, queries.shape[2]
    pages = form.store(widen(latents[:, None], backend), widen(rope_keys[:, None], backend), pages, rows)
    joined = jnp.concatenate([widen(part, backend) for part in (queries, rope_queries)], -1, queries.dtype)
    read = read or (native.read_latent if backend == Backend.NATIVE else form.read)
    result = read(joined, pages, rows, scale=scale, latent_dim=stored_width(latent_dim, backend))
    return result[..., :latent_dim], pages


def stored_width(width: int, backend: Backend) -> int:
    """Each part fills whole vector registers, so that a kernel can take the latent alone."""
    multiple = {Backend.PALLAS: LANES, Backend.NATIVE: native.HEAD_DIM_MULTIPLE}.get(backend, 1)
    return width + -width % multiple


def widen(heads: jax.Array, backend: Backend) -> jax.Array:
    width = heads.shape[2]
    return jnp.pad(heads, ((0, 0), (0, 0), (0, stored_width(width, backend) - width)))
