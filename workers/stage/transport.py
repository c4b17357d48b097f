"""Carries hidden states to the next stage and the Frontier back to the first, by `jax.experimental.transfer`.

Each host pulls from the host of the same index in the stage before it. A transfer's id is its step.
"""

from collections import deque
from typing import Any

import jax
from jax.experimental import transfer

from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import StepPlan
from podline.runner.errors import SetupError
from podline.runner.sharding import zeros
from podline.runner.stage import Inflow, Stage
from podline.runner.tensors import Frontier, describe_frontier, describe_tensors
from podline.workers.host.address import host_and_port
from podline.workers.protocol.stage_messages import TransferSource


def start_server(ip: str, transports: int = 1) -> transfer.TransferServer:
    address = host_and_port(ip, 0)
    client = jax.local_devices()[0].client
    return transfer.start_transfer_server(client, address, [address] * transports, transfer_size=4 << 20)


def signature(specs: Any) -> str:
    """A transfer moves shard buffers in order and checks nothing, so both ends compare this first."""

    def spell(spec: jax.ShapeDtypeStruct) -> str:
        shards = spec.sharding.addressable_devices_indices_map(spec.shape)
        return f"{spec.dtype}{spec.shape}{list(shards.values())}"

    return str(jax.tree.map(spell, specs))


class Ring:
    """One stage's place in the ring. A lone stage hands the Frontier to itself."""

    def __init__(self, stage: Stage, ip: str) -> None:
        config, mesh = stage.config, stage.mesh
        self._config = config
        self._alone = config.is_first and config.is_last
        self._server = None if self._alone else start_server(ip)
        self._upstream: Any = None
        self._frontier_spec = describe_frontier(config, mesh)
        self._inflow_specs, self._outflow_specs = (
            {size: describe_tensors(config, mesh, size, layer) for size in stage.buckets.tokens}
            for layer in (config.layers.start, config.layers.stop)
        )
        self._frontier: Frontier = zeros(self._frontier_spec)
        self._coming: deque[tuple[int, Frontier]] = deque()

    @property
    def transfer_source(self) -> TransferSource:
        sent = self._frontier_spec if self._config.is_last else self._outflow_specs
        return TransferSource(self._server.address() if self._server else "", signature(sent))

    def connect(self, upstream: TransferSource) -> None:
        expected = signature(self._frontier_spec if self._config.is_first else self._inflow_specs)
        if upstream.signature != expected:
            raise SetupError(f"Stages disagree: one sends {upstream.signature}, the next expects {expected}.")
        if self._server:
            self._upstream = self._server.connect(upstream.address)

    def take(self, plan: StepPlan, bucket: Bucket) -> Inflow:
        """Returns at once, with arrays that arrive later."""
        if not self._config.is_first:
            return self._upstream.pull(plan.step, self._inflow_specs[bucket.tokens])
        while self._coming and self._coming[0][0] <= plan.frontier_step:
            _, self._frontier = self._coming.popleft()
        if plan.samples and not self._alone:
            # Every Frontier is pulled, needed or not: an offer that nobody pulls holds its memory.
            self._coming.append((plan.step, self._upstream.pull(plan.step, self._frontier_spec)))
        return self._frontier

    def offer(self, plan: StepPlan, outflow: Inflow) -> None:
        if self._server:
            self._server.await_pull(plan.step, outflow)
        elif isinstance(outflow, Frontier):
            self._coming.append((plan.step, outflow))
