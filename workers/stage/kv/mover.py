"""Carries KV pages from one replica's devices straight to another's, or to a tier, beside the steps."""

import datetime
import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
from jax.experimental.transfer import make_error_array

from podline.runner.kv.cache import describe_stored_page
from podline.runner.kv.page_port import PagePort, Parts
from podline.runner.kv.spec import Reach, heads_on
from podline.runner.sharding import zeros
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.transfer import start_server
from podline.workers.protocol.kv_tiers import RestorePages, StorePages
from podline.workers.protocol.kv_transfer import (
    Chunk,
    Copied,
    DropPages,
    OfferPages,
    PageTables,
    Piece,
    PlacePages,
    PullPages,
    Transfer,
    WithdrawPages,
    ids_in,
)
from podline.workers.protocol.stage_messages import Holder, HostId
from podline.workers.protocol.wires import PageCommand
from podline.workers.stage.kv.shares import Arrived, on_one_device, part_on
from podline.workers.stage.kv.store import KVStore
from podline.workers.stage.proof import corner_on, holds_pattern, layout_of, pattern

TRANSPORTS = 4
_POLL_SECONDS = 0.001
_IDLE_SECONDS = 1
_SPARE_JOBS = 64  # that a driver has given up on, beyond those that it waits for
_WITHDRAWN = datetime.timedelta(seconds=10)

_PartAt = Callable[[int, tuple[int, int]], Any]  # a chunk's, by device and key


class _Proof(NamedTuple):
    sender: Holder
    shard: Any
    seed: list[int]


class _Arriving(NamedTuple):
    pages: list[Any]
    proofs: list[_Proof]


class KVMover:
    """`handle` runs on the thread that launches steps, and waits for nothing. `watch` has its own."""

    def __init__(
        self,
        stage: Stage,
        spec: ReplicaSpec,
        host: HostId,
        ip: str,
        report: Callable[[Copied], None],
        neighbours: int = 1,
    ) -> None:
        self._replica = spec
        self._stage = stage
        self._host = host
        self._report = report
        self._ports = PagePort.by_reach(stage.config, stage.layout, stage.programs)
        jobs = len(self._ports) * spec.stores_in_flight + spec.segment_window + _SPARE_JOBS
        self.store = KVStore(stage, self._ports, spec.options, neighbours, jobs, report)
        # A server of its own, so that pages never queue ahead of a step's hidden states.
        self._server = start_server(ip, TRANSPORTS)
        self._connections: dict[str, Any] = {}
        self._devices = {device.id: device for device in stage.mesh.local_devices}
        self._specs = {
            (reach, size): port.describe(size) for reach, port in self._ports.items() for size in reach.chunks
        }
        self._blanks: dict[tuple[Reach, int], Parts] = {}
        self._fetched: dict[int, list[Arrived] | Future[list[Arrived]]] = {}
        self._arriving: dict[int, _Arriving] = {}
        self._has_arrivals = threading.Event()

    @property
    def holders(self) -> tuple[Holder, ...]:
        config, address = self._stage.config, self._server.address()
        return tuple(
            Holder(self._host, address, device.id, rank, config.cache_layers, shard, config.tp)
            for rank, devices in enumerate(self._stage.mesh.devices)
            for shard, device in enumerate(devices)
            if device.id in self._devices
        )

    @property
    def page_layouts(self) -> str:
        """Over the whole model, so that every host of a replica gives the same."""
        config, device, digest = self._stage.config, self._stage.mesh.local_devices[0], hashlib.sha256()
        for run in config.layer_runs:
            spec = config.cache_groups.layers[run.layers[0]].stored(run.heads)
            leaves = jax.tree.leaves(describe_stored_page(config, spec, self._stage.backend))
            for size, leaf in product(run.reach.chunks, leaves):
                piece = jax.ShapeDtypeStruct((len(run.layers), size, *leaf.shape), leaf.dtype)
                digest.update(layout_of(piece, device).encode())
        return digest.hexdigest()[:16]

    def rehearse(self) -> None:
        for (reach, size), specs in self._specs.items():
            port, ids = self._ports[reach], [[0] * size] * len(self._stage.config.cache_groups.reaches)
            if self._replica.sends_pages:
                port.gather(self._stage.pages, ids)
            if self._replica.receives_pages:
                self._stage.pages = port.scatter(self._stage.pages, 0, ids, zeros(specs))

    def handle(self, message: PageCommand) -> None:
        match message:
            case OfferPages(transfer, page_ids, from_host_memory=False):
                self._offer(transfer, partial(self._from_devices, page_ids))
            case OfferPages(transfer, slots):
                self.store.after_stores(partial(self._offer, transfer, partial(self._from_memory, slots)))
            case WithdrawPages(transfer):
                self.store.after_stores(partial(self._withdraw, transfer))  # and so after any offer
            case PullPages(transfer):
                self._pull(transfer)
            case StorePages():
                self.store.store(message)
            case RestorePages():
                self._fetched[message.id] = self.store.restore(message)
            case PlacePages(transfer_id, rank, page_ids):
                fetched = self._fetched.pop(transfer_id)
                for chunk in fetched.result() if isinstance(fetched, Future) else fetched:
                    self._place(chunk, rank, page_ids)
            case DropPages(transfer_id):
                self._arriving.pop(transfer_id, None)
                if isinstance(dropped := self._fetched.pop(transfer_id, None), Future):
                    dropped.cancel()
                self._connections.clear()  # Its sender may be dead, and another may get the same address.

    def _own(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return (chunk for chunk in chunks if chunk.reach in self._ports)

    def _from_devices(self, page_ids: PageTables, chunk: Chunk) -> _PartAt:
        parts = self._ports[chunk.reach].gather(self._stage.pages, ids_in(page_ids, chunk.pages))
        return lambda device, key: part_on(parts[key], device)

    def _from_memory(self, slots: PageTables, chunk: Chunk) -> _PartAt:
        group = self._stage.config.cache_groups.reaches.index(chunk.reach)
        return partial(self.store.part_at, slots=ids_in(slots, chunk.pages)[group])

    def _offer(self, transfer: Transfer, read: Callable[[Chunk], _PartAt]) -> None:
        for chunk in self._own(transfer.proofs()):
            for part_id, (sender, _, key, _) in chunk.pieces:
                if sender.host == self._host:
                    specs, seeds = self._spec_leaves(chunk, key, sender), self._seeds(chunk, key, sender)
                    leaves = zip(specs, seeds, strict=True)
                    patterns = [jax.device_put(pattern(spec, seed), spec.sharding) for spec, seed in leaves]
                    self._server.await_pull(part_id, patterns)
        for chunk in self._own(transfer.chunks()):
            part_at = read(chunk)
            for part_id, (sender, _, key, _) in chunk.pieces:
                if sender.host == self._host:
                    self._server.await_pull(part_id, part_at(sender.device, key))

    def _withdraw(self, transfer: Transfer) -> None:
        """An offer is freed by another under its id. The error also ends a pull that waits for it."""
        for chunk in self._own([*transfer.proofs(), *transfer.chunks()]):
            for part_id, (sender, _, key, _) in chunk.pieces:
                if sender.host == self._host:
                    specs = self._spec_leaves(chunk, key, sender)
                    errors = [make_error_array(spec, "the lease has ended") for spec in specs]
                    self._server.await_pull(part_id, errors, timeout=datetime.datetime.now() + _WITHDRAWN)

    def _pull(self, transfer: Transfer) -> None:
        proofs = [
            _Proof(sender, shard, seed)
            for chunk in self._own(transfer.proofs())
            for (sender, receiver, _, key), part in self._pull_pieces(chunk)
            for shard, seed in zip(jax.tree.leaves(part), self._seeds(chunk, key, receiver), strict=True)
        ]
        arrived = []
        for chunk in self._own(transfer.chunks()):
            arrived.append(Arrived(chunk.reach, chunk.pages, {}))
            for (_, receiver, _, key), part in self._pull_pieces(chunk):
                arrived[-1].parts.setdefault(key, {})[receiver.device] = part
        self._fetched[transfer.id] = arrived
        self._arriving[transfer.id] = _Arriving(jax.tree.leaves([each.parts for each in arrived]), proofs)
        self._has_arrivals.set()

    def _pull_pieces(self, chunk: Chunk) -> Iterator[tuple[Piece, Any]]:
        for part_id, piece in chunk.pieces:
            if piece.receiver.host == self._host:
                if (address := piece.sender.address) not in self._connections:
                    self._connections[address] = self._server.connect(address)
                spec = self._spec(chunk, piece.receiver_key, piece.receiver)
                yield piece, self._connections[address].pull(part_id, spec)

    def _seeds(self, chunk: Chunk, key: tuple[int, int], holder: Holder) -> list[list[int]]:
        """They name the layer and the head that the device really holds, whatever the plan takes it to."""
        config, (layer, head) = self._stage.config, key
        run = next(run for run in config.layer_runs if run.layers[0] == layer)
        wholes = jax.tree.leaves(self._specs[chunk.reach, len(chunk.pages)][key])
        shard = corner_on(wholes[0], self._devices[holder.device])[2] // (
            run.heads * config.cache_groups.layers[layer].folds
        )
        return [[layer, heads_on(shard, config.tp, run.all_heads)[head], leaf] for leaf in range(len(wholes))]

    def _place(self, chunk: Arrived, rank: int, page_ids: PageTables) -> None:
        kind, port = (chunk.reach, len(chunk.pages)), self._ports[chunk.reach]
        parts = {key: self._assemble(kind, key, chunk.parts.get(key, {})) for key in self._specs[kind]}
        self._stage.pages = port.scatter(self._stage.pages, rank, ids_in(page_ids, chunk.pages), parts)

    def _assemble(self, kind: tuple[Reach, int], key: tuple[int, int], arrived: dict[int, Any]) -> Any:
        """The devices of other ranks have received nothing, and bring zeros."""
        if len(arrived) < len(self._devices) and kind not in self._blanks:
            self._blanks[kind] = zeros(self._specs[kind])
        return jax.tree.map(
            lambda spec, *shards: jax.make_array_from_single_device_arrays(
                spec.shape, spec.sharding, list(shards)
            ),
            self._specs[kind][key],
            *(arrived[d] if d in arrived else part_on(self._blanks[kind][key], d) for d in self._devices),
        )

    def _spec(self, chunk: Chunk, key: tuple[int, int], holder: Holder) -> Any:
        return on_one_device(self._specs[chunk.reach, len(chunk.pages)][key], self._devices[holder.device])

    def _spec_leaves(self, chunk: Chunk, key: tuple[int, int], holder: Holder) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(self._spec(chunk, key, holder))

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
        pages, proofs = self._arriving.get(transfer_id, _Arriving([], []))
        arrays = [proof.shard for proof in proofs] + pages
        is_ready = all(array.is_ready() for array in reversed(arrays))
        if is_ready and self._arriving.pop(transfer_id, None) is not None:
            try:
                jax.block_until_ready(arrays)
                fault = self._fault_in(proofs)
            except jax.errors.JaxRuntimeError as error:
                fault = str(error)
            self._report(Copied(transfer_id, 0 if fault else sum(array.nbytes for array in pages), fault))

    def overdue(self, transfer_id: int) -> list[HostId]:
        """The senders whose proofs have not arrived."""
        proofs = self._arriving.get(transfer_id, _Arriving([], [])).proofs
        return sorted({sender.host for sender, shard, _ in proofs if not shard.is_ready()})

    def _fault_in(self, proofs: list[_Proof]) -> str | None:
        for sender, shard, seed in proofs:
            if not holds_pattern(shard, seed):
                return (
                    f"the link from the sender's {sender.host} ({sender.address}) to {self._host} here "
                    f"gave other bytes than those of layer {seed[0]}, head {seed[1]}"
                )
        return None
