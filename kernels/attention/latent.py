"""Multi-head latent attention in its absorbed form.

It has one KV head, whose key is a latent and a RoPE key side by side, and whose value is the latent.
"""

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
        1, page_size, _stored_width(latent_dim, backend) + _stored_width(rope_dim, backend), dtype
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
) -> tuple[jax.Array, Pages]:
    """Store the new latents and RoPE keys in `pages`, and attend causally over each row's sequence.

    queries       [tokens, heads, latent_dim], with the key's up-projection absorbed
    rope_queries  [tokens, heads, rope_dim]
    latents       [tokens, latent_dim]
    rope_keys     [tokens, rope_dim]

    Returns weighted sums of latents, shaped and typed like `queries` and zero for padding, and the pages.
    """

    def widen(part: jax.Array) -> jax.Array:
        width = part.shape[2]
        return jnp.pad(part, ((0, 0), (0, 0), (0, _stored_width(width, backend) - width)))

    form = pallas if backend == Backend.PALLAS else plain
    latent_dim = queries.shape[2]
    pages = form.store(widen(latents[:, None]), widen(rope_keys[:, None]), pages, rows)
    joined = jnp.concatenate([widen(queries), widen(rope_queries).astype(queries.dtype)], axis=-1)
    read = native.read_latent if backend == Backend.NATIVE else form.read
    result = read(joined, pages, rows, scale=scale, latent_dim=_stored_width(latent_dim, backend))
    return result[..., :latent_dim], pages


def _stored_width(width: int, backend: Backend) -> int:
    """Each part fills whole vector registers, so that a kernel can take the latent alone."""
    multiple = {Backend.PALLAS: LANES, Backend.NATIVE: native.HEAD_DIM_MULTIPLE}.get(backend, 1)
    return width + -width % multiple
