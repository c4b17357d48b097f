"""Sends each token to the devices that hold its experts, and brings their results back.

A device sends each other one at most a *batch* of rows in a round, which bounds the buffers. Where tokens
crowd onto a few experts, more rounds follow, so none is dropped.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.all_to_all import Runs, all_to_all
from podline.kernels.backend import Backend
from podline.runner.sharding import DATA, MODEL

_ALL = DATA, MODEL
HEADROOM = 2  # A batch is this many times the rows that an even choice of experts would send.
_LEAST_BATCH = 16


def _batch_rows(tokens: int, chosen: int, held: int, devices: int) -> int:
    """For a device with this many tokens. A token chooses no expert twice."""
    return min(max(-(-HEADROOM * tokens * chosen // devices), _LEAST_BATCH), tokens * min(chosen, held))


def dispatch(
    x: jax.Array,
    chosen: jax.Array,
    held: int,
    run: Callable[[jax.Array, jax.Array], jax.Array],
    backend: Backend,
) -> jax.Array:
    """[tokens, choices, hidden size]. Each device holds `held` experts, and -1 in `chosen` is none.

    `run(rows, experts)` gives the results of this device's experts, and has `held` for a row of padding.
    """
    devices, (tokens, choices) = lax.axis_size(_ALL), chosen.shape
    batch = _batch_rows(tokens, choices, held, devices)
    experts = jnp.where(chosen < 0, devices * held, chosen)
    order = jnp.argsort(experts.ravel())
    rows = x[order // choices]

    counts = jnp.sum(experts.reshape(-1, 1) == jnp.arange(devices * held), axis=0).reshape(devices, held)
    sizes = counts.sum(axis=1)
    firsts = jnp.cumsum(sizes) - sizes
    notice = jnp.column_stack([firsts, jnp.full(devices, sizes.max()), counts.cumsum(axis=1)])
    notices = lax.all_to_all(notice, _ALL, 0, 0)
    their_firsts, rounds, ends = notices[:, 0], -(-notices[:, 1].max() // batch), notices[:, 2:]
    send = partial(all_to_all, most=batch, axis=_ALL, backend=backend)

    def go_round(number: jax.Array, results: jax.Array) -> jax.Array:
        done = number * batch
        ours = Runs(firsts + jnp.minimum(done, sizes), (sizes - done).clip(0, batch))
        theirs = Runs(jnp.arange(devices) * batch, (ends[:, -1] - done).clip(0, batch))
        room = jnp.zeros((devices * batch, x.shape[1]), x.dtype)
        came = send(rows, ours, room, theirs, targets=jnp.full(devices, lax.axis_index(_ALL) * batch))
        wanted = jnp.sum(ends[:, None] <= done + jnp.arange(batch)[:, None], axis=2)
        targets = their_firsts + jnp.minimum(done, ends[:, -1])
        return send(run(came, wanted.ravel()), theirs, results, ours, targets=targets)

    results = lax.fori_loop(0, rounds, go_round, jnp.zeros_like(rows))
    return results[jnp.argsort(order)].reshape(tokens, choices, -1)
