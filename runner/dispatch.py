"""Sends each token to the devices that hold its experts, and brings their results back.

A device sends each other one at most a *batch* of rows in a round, which bounds the buffers. Where tokens
crowd onto a few experts, more rounds follow, so none is dropped.

In a large step each device's experts are served in two *halves*, which share nothing. So one half's rows can
travel while the other's are multiplied, and no weight is read twice.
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
LEAST_HALVED = 1024  # of one device's rows. Fewer wait for the links' latency, which halves would double.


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
    halves = 2 if held % 2 == 0 and chosen.size >= LEAST_HALVED else 1
    each = held // halves
    batch = _batch_rows(tokens, choices, each, halves * devices)
    experts = jnp.where(chosen < 0, devices * held, chosen)
    order = jnp.argsort(experts.ravel())
    rows = x[order // choices]

    counts = jnp.sum(experts.reshape(-1, 1) == jnp.arange(devices * held), axis=0).reshape(-1, each)
    sizes = counts.sum(axis=1)
    firsts = jnp.cumsum(sizes) - sizes
    notice = jnp.column_stack([firsts, jnp.full_like(sizes, sizes.max()), counts.cumsum(axis=1)])
    notices = lax.all_to_all(notice.reshape(devices, halves, -1), _ALL, 0, 0)
    send = partial(all_to_all, most=batch, axis=_ALL, backend=backend)

    def serve(half: int, done: jax.Array, results: jax.Array) -> jax.Array:
        their_firsts, ends, own_sizes = notices[:, half, 0], notices[:, half, 2:], sizes[half::halves]
        ours = Runs(firsts[half::halves] + jnp.minimum(done, own_sizes), (own_sizes - done).clip(0, batch))
        theirs = Runs(jnp.arange(devices) * batch, (ends[:, -1] - done).clip(0, batch))
        room = jnp.zeros((devices * batch, x.shape[1]), x.dtype)
        came = send(rows, ours, room, theirs, targets=jnp.full(devices, lax.axis_index(_ALL) * batch))
        wanted = jnp.sum(ends[:, None] <= done + jnp.arange(batch)[:, None], axis=2).ravel()
        made = run(came, jnp.where(wanted < each, half * each + wanted, held))
        return send(made, theirs, results, ours, targets=their_firsts + jnp.minimum(done, ends[:, -1]))

    def go_round(number: jax.Array, results: jax.Array) -> jax.Array:
        for half in range(halves):
            results = serve(half, number * batch, results)
        return results

    results = lax.fori_loop(0, -(-notices[..., 1].max() // batch), go_round, jnp.zeros_like(rows))
    return results[jnp.argsort(order)].reshape(tokens, choices, -1)
