"""An all-to-all in which each device sends each other a different number of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.pallas import tpu as pltpu

from podline.kernels.backend import Backend


class Runs(NamedTuple):
    """[devices, runs]: for each device of the axis, the rows of an array that go to it or come from it."""

    firsts: jax.Array
    sizes: jax.Array


def all_to_all(
    rows: jax.Array,
    sent: Runs,
    into: jax.Array,
    received: Runs,
    *,
    targets: jax.Array,
    most: int,
    axis: Any,
    backend: Backend,
) -> jax.Array:
    """`into`, with the runs that came.

    No device is sent more than `most` rows, and no two runs of an array overlap.

    `targets` is where each device receives ours, which the TPU's form needs since it writes there itself.
    """
    if backend == Backend.PALLAS and _has_ragged_all_to_all():
        return lax.ragged_all_to_all(
            rows, into, *map(jnp.ravel, (*sent, targets, received.sizes)), axis_name=axis
        )
    # Each device's runs are put end to end, and padded to the most that there can be.
    sent_ends, received_ends = sent.sizes.cumsum(axis=1), received.sizes.cumsum(axis=1)
    run = jnp.sum(sent_ends[:, None, :-1] <= jnp.arange(most)[:, None], axis=2)
    sources = jnp.take_along_axis(sent.firsts + sent.sizes - sent_ends, run, axis=1) + jnp.arange(most)
    came = lax.all_to_all(rows.at[sources].get(mode="clip"), axis, 0, 0)
    starts = jnp.arange(len(came))[:, None] * most + received_ends - received.sizes
    offsets = jnp.arange(len(into))[:, None] - received.firsts.ravel()
    within = (offsets >= 0) & (offsets < received.sizes.ravel())
    picked = lax.collapse(came, 0, 2)[jnp.where(within, starts.ravel() + offsets, 0).sum(axis=1)]
    return jnp.where(within.any(axis=1, keepdims=True), picked, into)


def _has_ragged_all_to_all() -> bool:
    """XLA has none for a CPU, and is reported to refuse it on large v5e slices."""
    return pltpu.is_tpu_device() and pltpu.get_tpu_info().chip_version != pltpu.ChipVersion.TPU_V5E
