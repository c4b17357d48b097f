"""Where an ingress follows the desired state, and changes it."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

from podline.cluster.routing.admission import STOPPING, Admission
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import SyncStatus
from podline.cluster.state.registry import Registry
from podline.workers.protocol.admin_tasks import AdapterTask
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

POLL_SECONDS = 0.25


class StateSync:
    def __init__(
        self,
        ingress_id: str,
        registry: Registry,
        replicas: ReplicaSet,
        admission: Admission,
        dispatcher: Dispatcher,
        offer_adapters: Callable[[Collection[AdapterTask]], None],
    ) -> None:
        self._id = ingress_id
        self._registry = registry
        self._replicas = replicas
        self._admission = admission
        self._dispatcher = dispatcher
        self._offer_adapters = offer_adapters

    @property
    def status(self) -> SyncStatus:
        in_use = frozenset(self._dispatcher.adapters_in_use)
        stopped = self._replicas.desired.stop_at is not None and not self._admission.sequences
        return SyncStatus(self._replicas.desired.revision, self._admission.quiet, in_use, stopped)

    @property
    def statuses(self) -> dict[str, SyncStatus]:
        """Of every ingress that is alive."""
        return self._replicas.sync_statuses(time.monotonic()) | {self._id: self.status}

    async def amend(self, change: Callable[[DesiredState], DesiredState]) -> DesiredState:
        """`change` runs on another thread, perhaps more than once."""
        try:
            async with asyncio.timeout(self._replicas.timeout):
                desired = await asyncio.to_thread(self._registry.amend, change)
        except TimeoutError:
            raise Refusal("Ray's key-value store does not answer.", status=503) from None
        if self._replicas.follow(desired):
            self._offer_adapters(desired.adapters.values())
        self._admission.hold(self._replicas.desired.hold)
        if (stop_at := self._replicas.desired.stop_at) is not None and time.time() > stop_at:
            self._dispatcher.fail_all(STOPPING)
        return desired

    async def refresh(self) -> DesiredState:
        """Also clears away the tasks whose time is over."""
        in_use = {task_id for status in self.statuses.values() for task_id in status.adapters_in_use}
        return await self.amend(lambda desired: desired.tidied(in_use))

    async def watch(self) -> None:
        while True:
            try:
                await self.refresh()
            except Exception as error:
                logger.warning("Could not read the desired state: %r", error)
                self._admission.hold(self._replicas.desired.hold)  # A hold lapses all the same.
            await asyncio.sleep(POLL_SECONDS)
