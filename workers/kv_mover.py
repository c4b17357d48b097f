"""Carries KV pages from a prefill stage's devices straight to a decode stage's, beside the steps."""

import datetime
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import transfer
from jax.sharding import make_single_device_sharding

from podline.runner.config import PAGE_CHUNKS
from podline.runner.page_port import PagePort, Parts
from podline.runner.sharding import zeros
from podline.runner.stage import Stage
from podline.workers.kv_plan import DropPages, OfferPages, Order, PlacePages, Pulled, PullPages, WithdrawPages
from podline.workers.messages import Holder, HostId
from podline.workers.transport import start_server

TRANSPORTS = 4
_POLL_SECONDS = 0.001
_IDLE_SECONDS = 1
_WITHDRAWN = datetime.timedelta(seconds=10)


class KVMover:
    """`handle` runs on the thread that launches steps, and waits for nothing. `watch` has its own."""

    def __init__(self, stage: Stage, host: HostId, ip: str, report: Callable[[Pulled], None]) -> None:
        assert stage.config.cuts is not None
        self._stage = stage
        self._host = host
        self._report = report
        self._port = PagePort(stage.config, stage.config.cuts, stage.programs)
        # A server of its own, so that pages never queue ahead of a step's hidden states.
        self._server = start_server(ip, TRANSPORTS)
        self._connections: dict[str, Any] = {}
        self._devices = {device.id: device for device in stage.mesh.local_devices}
        self._specs = {size: self._port.describe(size) for size in PAGE_CHUNKS}
        self._blanks: dict[int, Parts] = {}
        self._pulled: dict[int, dict[int, jax.Array]] = {}
        self._arriving: dict[int, list[Any]] = {}
        self._has_arrivals = threading.Event()

    @property
    def holders(self) -> tuple[Holder, ...]:
        config = self._stage.config
        return tuple(
            Holder(
                self._host,
                self._server.address(),
                device.id,
                rank,
                config.cache_layers,
                config.kv_heads_of(shard),
            )
            for rank, devices in enumerate(self._stage.mesh.devices)
            for shard, device in enumerate(devices)
            if device.id in self._devices
        )

    def rehearse(self, sends: bool) -> None:
        for size in PAGE_CHUNKS:
            if sends:
                self._port.gather(self._stage.pages, [0] * size)
            else:
                self._stage.pages = self._port.scatter(
                    self._stage.pages, 0, [0] * size, zeros(self._specs[size])
                )

    def handle(self, message: Any) -> None:
        match message:
            case OfferPages(order, page_ids):
                self._offer(order, page_ids)
            case WithdrawPages(order):
                self._withdraw(order)
            case PullPages(order):
                self._pull(order)
            case PlacePages(order, rank, page_ids):
                self._place(order, rank, page_ids)
            case DropPages(transfer_id):
                self._arriving.pop(transfer_id, None)
                self._pulled.pop(transfer_id, None)
                self._connections.clear()  # Its sender may be dead, and another may get the same address.

    def _offer(self, order: Order, page_ids: list[int]) -> None:
        for chunk, pieces in order.chunks():
            parts = self._port.gather(self._stage.pages, page_ids[chunk])
            for part_id, (sender, _, layer, head) in pieces:
                if sender.host == self._host:
                    self._server.await_pull(
                        part_id, _shards(parts[layer, head - sender.heads.start])[sender.device]
                    )

    def _withdraw(self, order: Order) -> None:
        """An offer is freed by another under its id. The error also ends a pull that waits for it."""
        for chunk, pieces in order.chunks():
            for part_id, (sender, _, layer, _) in pieces:
                if sender.host == self._host:
                    error = transfer.make_error_array(self._spec(chunk, layer, sender), "the lease has ended")
                    self._server.await_pull(part_id, error, timeout=datetime.datetime.now() + _WITHDRAWN)

    def _pull(self, order: Order) -> None:
        pulled = self._pulled[order.transfer] = {}
        for chunk, pieces in order.chunks():
            for part_id, (sender, receiver, layer, _) in pieces:
                if receiver.host == self._host:
                    if sender.address not in self._connections:
                        self._connections[sender.address] = self._server.connect(sender.address)
                    spec = self._spec(chunk, layer, receiver)
                    pulled[part_id] = self._connections[sender.address].pull(part_id, spec)
        self._arriving[order.transfer] = list(pulled.values())
        self._has_arrivals.set()

    def _place(self, order: Order, rank: int, page_ids: list[int]) -> None:
        pulled = self._pulled.pop(order.transfer)
        for chunk, pieces in order.chunks():
            size = chunk.stop - chunk.start
            shards: dict[tuple[int, int], dict[int, jax.Array]] = {key: {} for key in self._specs[size]}
            for part_id, (_, receiver, layer, head) in pieces:
                if receiver.host == self._host:
                    shards[layer, head - receiver.heads.start][receiver.device] = pulled[part_id]
            parts = {key: self._assemble(size, key, arrived) for key, arrived in shards.items()}
            self._stage.pages = self._port.scatter(self._stage.pages, rank, page_ids[chunk], parts)

    def _assemble(self, size: int, key: tuple[int, int], arrived: dict[int, jax.Array]) -> jax.Array:
        """The devices of other ranks have received nothing, and bring zeros."""
        spec = self._specs[size][key]
        if len(arrived) < len(self._devices):
            if size not in self._blanks:
                self._blanks[size] = zeros(self._specs[size])
            arrived = _shards(self._blanks[size][key]) | arrived
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, list(arrived.values()))

    def _spec(self, chunk: slice, layer: int, holder: Holder) -> jax.ShapeDtypeStruct:
        spec = self._specs[chunk.stop - chunk.start][layer, 0]
        sharding = make_single_device_sharding(self._devices[holder.device])
        return jax.ShapeDtypeStruct(spec.sharding.shard_shape(spec.shape), spec.dtype, sharding=sharding)

    def watch(self) -> None:
        """It polls, because a wait for a frozen sender could never be ended."""
        while True:
            if not self._arriving:
                self._has_arrivals.wait(_IDLE_SECONDS)
                self._has_arrivals.clear()
            for transfer_id in list(self._arriving):
                self._check(transfer_id)
            time.sleep(_POLL_SECONDS)

    def _check(self, transfer_id: int) -> None:
        arrays = self._arriving.get(transfer_id, [])
        if (
            all(array.is_ready() for array in reversed(arrays))
            and self._arriving.pop(transfer_id, None) is not None
        ):
            try:
                jax.block_until_ready(arrays)
            except jax.errors.JaxRuntimeError as error:
                self._report(Pulled(transfer_id, 0, str(error)))
            else:
                self._report(Pulled(transfer_id, sum(array.nbytes for array in arrays)))


def _shards(array: jax.Array) -> dict[int, jax.Array]:
    return {shard.device.id: shard.data for shard in array.addressable_shards}
