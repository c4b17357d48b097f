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
from podline.kernels.routing import add_rows, take_rows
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
    shares: jax.Array,
    held: int,
    run: Callable[[jax.Array, jax.Array], jax.Array],
    backend: Backend,
) -> jax.Array:
    """Each token's sum of its shares of its experts' results.

    Each device holds `held`, and -1 in `chosen` is none.

    `run(rows, sizes)` gives the results of this device's experts, for rows that are sorted by expert.
    """
    devices, here, (tokens, choices) = lax.axis_size(_ALL), lax.axis_index(_ALL), chosen.shape
    halves = 2 if held % 2 == 0 and chosen.size >= LEAST_HALVED else 1
    each = held // halves
    batch = _batch_rows(tokens, choices, each, halves * devices)
    experts = jnp.where(chosen < 0, devices * held, chosen).ravel()
    order, live = jnp.argsort(experts), jnp.sum(chosen >= 0)
    rows = take_rows(x, order // choices, live, backend)

    # [sender, receiver, half, expert]. Every device knows them all, and so where each row belongs.
    counts = lax.all_gather(jnp.sum(experts[:, None] == jnp.arange(devices * held), axis=0), _ALL)
    firsts = _firsts(counts).reshape(devices, devices, halves, each)
    counts = counts.reshape(firsts.shape)
    send = partial(all_to_all, most=batch, axis=_ALL, backend=backend)

    def serve(half: int, done: jax.Array, results: jax.Array) -> jax.Array:
        due, before = counts[:, :, half], _firsts(counts[:, :, half])
        gone = (done - before).clip(0, due)
        sizes, sources = (done + batch - before).clip(0, due) - gone, firsts[:, :, half] + gone
        # A receiver has them by expert, and then by sender.
        places = (
            _firsts(sizes.transpose(1, 2, 0).reshape(devices, -1))
            .reshape(devices, each, devices)
            .transpose(2, 0, 1)
        )
        ours, theirs = Runs(sources[here], sizes[here]), Runs(places[:, here], sizes[:, here])
        came = send(
            rows, ours, lax.empty((devices * batch, x.shape[1]), x.dtype), theirs, targets=places[here]
        )
        made = run(came, jnp.pad(theirs.sizes.sum(axis=0), (half * each, held - (half + 1) * each)))
        return send(made, theirs, results, ours, targets=sources[:, here])

    def go_round(number: jax.Array, results: jax.Array) -> jax.Array:
        for half in range(halves):
            results = serve(half, number * batch, results)
        return results

    results = lax.fori_loop(
        0, -(-counts.sum(axis=3).max() // batch), go_round, lax.empty(rows.shape, rows.dtype)
    )
    return add_rows(results, order // choices, shares.ravel()[order], live, tokens, backend)


def _firsts(sizes: jax.Array) -> jax.Array:
    return sizes.cumsum(axis=-1) - sizes
