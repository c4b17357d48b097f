"""Carries hidden states to the next stage and the Frontier back to the first, by `jax.experimental.transfer`.

A shard goes to the device that has the same position in the next stage's mesh. Which host that is differs
from slice to slice, so a host may have several peers.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import transfer
from jax.sharding import Mesh

from podline.runner.batching.buckets import Bucket, Buckets
from podline.runner.batching.plan import StepPlan
from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.sharding import zeros
from podline.runner.stage import Inflow
from podline.runner.tensors import Frontier, describe_frontier, describe_tensors
from podline.workers.host.transfer import start_server
from podline.workers.protocol.offers import new_secret, offer_id
from podline.workers.protocol.stage_messages import HostId, RingEnd
from podline.workers.stage.proof import corner_on, have_arrived, holds_pattern, layout_of, pattern, shard_on

_FRONTIER = 0  # in the place of a number of tokens
_FIRST_PROOF = 1 << 48  # in the place of a step


class _Peer(NamedTuple):
    end: RingEnd
    devices: list[jax.Device]  # ours, whose positions it has too, in their order


class _Inflow(NamedTuple):
    """One size of what a stage takes."""

    tree: Any
    wholes: list[jax.ShapeDtypeStruct]
    shards: list[list[jax.ShapeDtypeStruct]]  # for each peer: by device, and then by leaf


class Ring:
    """One host's place in the ring. A lone stage hands the Frontier to itself."""

    def __init__(self, config: StageConfig, mesh: Mesh, host: HostId, ip: str) -> None:
        self._config = config
        self._mesh = mesh
        self._host = host
        self._server = None if config.is_first and config.is_last else start_server(ip)
        self._secret = new_secret()
        local = set(mesh.local_devices)
        self._devices = {place: device for place, device in enumerate(mesh.devices.flat) if device in local}

        def flow(layer: int) -> dict[int, Inflow]:
            if layer in (0, config.model.layers):
                return {_FRONTIER: describe_frontier(config, mesh)}
            return {size: describe_tensors(config, mesh, size, layer) for size in Buckets(config).tokens}

        self._taken, self._sent = flow(config.layers.start), flow(config.layers.stop)
        self._senders: list[tuple[_Peer, transfer.TransferConnection]] = []
        self._receivers: list[_Peer] = []
        self._inflows: dict[int, _Inflow] = {}
        self._proofs = 0
        self._frontier: Frontier = zeros(describe_frontier(config, mesh))
        self._coming: deque[tuple[int, Frontier]] = deque()

    @property
    def end(self) -> RingEnd:
        address = self._server.address() if self._server else ""
        return RingEnd(self._host, address, tuple(self._devices), self._signature(self._sent), self._secret)

    def connect(self, upstream: Sequence[RingEnd], downstream: Sequence[RingEnd]) -> None:
        """With the hosts of the stages before and after this one."""
        if not self._server:
            return
        for end in upstream:
            for sent, taken in zip(end.signature, self._signature(self._taken), strict=False):
                if sent != taken:
                    raise SetupError(
                        f"The layouts of two stages disagree: {end.host} sends {sent}, and {self._host} "
                        f"takes {taken}. Give all stages of a replica the same type of slice."
                    )
        senders, self._receivers = self._peers(upstream), self._peers(downstream)
        self._senders = [(peer, self._server.connect(peer.end.address)) for peer in senders]
        for size, specs in self._taken.items():
            wholes, tree = jax.tree.flatten(specs)
            shards = [[shard_on(whole, d) for d in peer.devices for whole in wholes] for peer in senders]
            self._inflows[size] = _Inflow(tree, wholes, shards)

    def prove(self, seconds: float) -> dict[HostId, float]:
        """Every host calls it at once. Gives the bytes a second that came from each sender."""
        if not self._server:
            return {}
        self._proofs += 1
        step, size = _FIRST_PROOF + self._proofs, max(self._taken)
        leaves = jax.tree.leaves(self._sent[max(self._sent)])
        self._send(step, [self._pattern(number, spec) for number, spec in enumerate(leaves)])
        started, rates = time.monotonic(), {}
        pulled = self._pull_shards(step, size)
        for (peer, _), shards in zip(self._senders, pulled, strict=True):
            try:
                if not have_arrived(shards, started + seconds):
                    raise self._fault(peer, f"carried nothing within {seconds:g} s")
            except jax.errors.JaxRuntimeError as error:
                raise self._fault(peer, f"is broken: {error}") from None
            rates[peer.end.host] = sum(shard.nbytes for shard in shards) / (time.monotonic() - started)
        for number, leaf in enumerate(jax.tree.leaves(self._assemble(size, pulled))):
            for shard in leaf.addressable_shards:
                if not holds_pattern(shard.data, [number, *corner_on(leaf, shard.device)]):
                    peer = next(peer for peer, _ in self._senders if shard.device in peer.devices)
                    raise self._fault(peer, f"gave device {shard.device.id} other bytes than its shard's")
        return rates

    def take(self, plan: StepPlan, bucket: Bucket) -> Inflow:
        """Returns at once, with arrays that arrive later."""
        if not self._config.is_first:
            return self._pull(plan.step, bucket.tokens)
        while self._coming and self._coming[0][0] <= plan.frontier_step:
            _, self._frontier = self._coming.popleft()
        if plan.samples and self._server:
            # Every Frontier is pulled, needed or not: an offer that nobody pulls holds its memory.
            self._coming.append((plan.step, self._pull(plan.step, _FRONTIER)))
        return self._frontier

    def offer(self, plan: StepPlan, outflow: Inflow) -> None:
        if self._server:
            self._send(plan.step, jax.tree.leaves(outflow))
        elif isinstance(outflow, Frontier):
            self._coming.append((plan.step, outflow))

    def _peers(self, ends: Sequence[RingEnd]) -> list[_Peer]:
        if sorted(place for end in ends for place in end.positions) != list(range(self._mesh.size)):
            raise SetupError(f"The hosts of stage {ends[0].host.stage} don't hold one mesh between them.")
        shared = ([d for place, d in self._devices.items() if place in end.positions] for end in ends)
        return [_Peer(end, devices) for end, devices in zip(ends, shared, strict=True) if devices]

    def _send(self, step: int, leaves: list[jax.Array]) -> None:
        assert self._server
        by_device = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
        for end, devices in self._receivers:
            shards = [leaf[device] for device in devices for leaf in by_device]
            self._server.await_pull(offer_id(self._secret, step, end.host.worker), shards)

    def _pull(self, step: int, size: int) -> Any:
        return self._assemble(size, self._pull_shards(step, size))

    def _pull_shards(self, step: int, size: int) -> list[list[jax.Array]]:
        wanted = zip(self._senders, self._inflows[size].shards, strict=True)
        return [
            connection.pull(offer_id(peer.end.secret, step, self._host.worker), specs)
            for (peer, connection), specs in wanted
        ]

    def _assemble(self, size: int, pulled: list[list[jax.Array]]) -> Any:
        tree, wholes, _ = self._inflows[size]
        shards = [shard for from_peer in pulled for shard in from_peer]
        return tree.unflatten(
            jax.make_array_from_single_device_arrays(
                whole.shape, whole.sharding, shards[number :: len(wholes)]
            )
            for number, whole in enumerate(wholes)
        )

    def _pattern(self, number: int, spec: jax.ShapeDtypeStruct) -> jax.Array:
        shards = [
            jax.device_put(pattern(shard_on(spec, device), [number, *corner_on(spec, device)]), device)
            for device in self._devices.values()
        ]
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, shards)

    def _signature(self, flow: dict[int, Inflow]) -> tuple[str, ...]:
        device, leaves = self._mesh.local_devices[0], jax.tree.leaves(flow)
        whole = f"{len(leaves)} arrays on a mesh of {self._mesh.devices.shape}"
        return whole, *(layout_of(shard_on(leaf, device), device) for leaf in leaves)

    def _fault(self, sender: _Peer, what: str) -> SetupError:
        return SetupError(f"The link from {sender.end.host} ({sender.end.address}) to {self._host} {what}.")
