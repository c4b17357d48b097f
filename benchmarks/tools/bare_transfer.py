"""One array from one process to another by `jax.experimental.transfer`, with nothing around it."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import jax
import numpy as np

from podline.workers.host.transfer import start_server
from podline.workers.stage.kv.mover import TRANSPORTS


def _send(orders: Connection) -> None:
    server = start_server("127.0.0.1", TRANSPORTS)
    orders.send(server.address())
    while True:
        transfer_id, size = orders.recv()
        server.await_pull(transfer_id, jax.device_put(np.ones(size, np.uint8)).block_until_ready())
        orders.send("offered")


@contextlib.contextmanager
def bare_transfer() -> Iterator[Callable[[int], float]]:
    """Gives a function that moves so many bytes, and returns the seconds that the pull took."""
    ours, theirs = multiprocessing.Pipe()
    sender = multiprocessing.get_context("spawn").Process(target=_send, args=(theirs,), daemon=True)
    sender.start()
    server = start_server("127.0.0.1", TRANSPORTS)
    connection = server.connect(ours.recv())

    def move(size: int) -> float:
        transfer_id = time.monotonic_ns()
        ours.send((transfer_id, size))
        ours.recv()
        spec = jax.ShapeDtypeStruct(
            (size,), np.uint8, sharding=jax.sharding.make_single_device_sharding(jax.devices()[0])
        )
        start = time.perf_counter()
        connection.pull(transfer_id, spec).block_until_ready()
        return time.perf_counter() - start

    try:
        yield move
    finally:
        sender.kill()
