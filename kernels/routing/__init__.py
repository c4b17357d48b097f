"""The way to a mixture's experts and back: choosing them, fetching their rows, and adding up the results."""

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.backend import Backend
from podline.kernels.routing import pallas


def top_k(scores: jax.Array, count: int, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """Like `lax.top_k`, for which a TPU would sort each line. A line has `count` scores above -inf."""
    if backend != Backend.PALLAS:
        return lax.top_k(scores, count)
    values, places = [], []
    for _ in range(count):
        values.append(scores.max(axis=-1))
        places.append(scores.argmax(axis=-1))
        scores = jnp.where(jnp.arange(scores.shape[-1]) == places[-1][..., None], -jnp.inf, scores)
    return jnp.stack(values, axis=-1), jnp.stack(places, axis=-1)


def take_rows(x: jax.Array, tokens: jax.Array, live: jax.Array, backend: Backend) -> jax.Array:
    """`x[tokens]`. Rows from `live` on may be anything, and cost a TPU nothing."""
    if backend == Backend.PALLAS and pallas.columns_at_once(len(x), x.shape[1], x.dtype):
        return pallas.take_rows(x, tokens, live)
    return x[tokens]


def add_rows(
    rows: jax.Array, tokens: jax.Array, shares: jax.Array, live: jax.Array, count: int, backend: Backend
) -> jax.Array:
    """For each of `count` tokens, the sum in float32 of its shares of the first `live` rows."""
    if backend == Backend.PALLAS and pallas.columns_at_once(count, rows.shape[1], rows.dtype):
        return pallas.add_rows(rows, tokens, shares, live, count)
    targets = jnp.where(jnp.arange(len(rows)) < live, tokens, count)
    return jax.ops.segment_sum(rows * shares[:, None].astype(jnp.float32), targets, count).astype(rows.dtype)
