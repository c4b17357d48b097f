"""The Ray Serve deployment that holds one engine. Requests reach it over links, not through Serve."""

import asyncio

from ray import serve

from podline.cluster.config.autoscaling import LOAD
from podline.cluster.config.pools import Fingerprint
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import ReplicaSpec


class Replica:
    async def __init__(self, spec: ReplicaSpec, fingerprint: Fingerprint, drain_seconds: float) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._drain_seconds = drain_seconds
        registry = Registry(context.app_name, fingerprint)
        self._supervisor = Supervisor(context.replica_id.unique_id, spec, registry, drain_seconds)
        await asyncio.wrap_future(self._supervisor.first_start)

    async def check_health(self) -> None:
        """A failed pipeline is the supervisor's to rebuild, which is quicker than a new process."""
        if fault := self._supervisor.fault:
            raise RuntimeError(f"The replica has to be replaced: {fault}")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._supervisor.measure_load()}

    async def __del__(self) -> None:
        """Serve calls this on scale-down, on an update and when the replica's node drains."""
        if self._supervisor.first_start.done() and self._supervisor.first_start.exception():
            return  # Its record stays, to tell why.
        await asyncio.to_thread(self._supervisor.drain, self._drain_seconds)
