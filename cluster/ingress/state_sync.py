"""Where an ingress follows a model's desired state, and changes it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from podline.cluster.config.revision import Revision
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.gate import STOPPING
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import DesiredState, PauseMode
from podline.cluster.state.records import SyncStatus
from podline.cluster.state.registry import Cell
from podline.workers.protocol.replica_messages import Refusal

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

POLL_SECONDS = 0.25
_WAIT_SECONDS = 0.02


class StateSync:
    def __init__(
        self,
        ingress_id: str,
        cell: Cell[DesiredState],
        replicas: ReplicaSet,
        dispatcher: Dispatcher,
        front_ends: Mapping[Revision, "FrontEnd"],
    ) -> None:
        """`front_ends` is the model's own mapping, and changes with its revisions."""
        self._id = ingress_id
        self.cell = cell
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._front_ends = front_ends
        self._aborted: dict[int, int] = {}

    @property
    def status(self) -> SyncStatus:
        desired, dispatcher = self._replicas.desired, self._dispatcher
        in_use = frozenset(dispatcher.adapters_in_use)
        stopped = desired.stop_at is not None and not dispatcher.gate.sequences
        return SyncStatus(
            desired.serial,
            dispatcher.pause.is_complete,
            in_use,
            stopped,
            self._aborted,
            bool(dispatcher.placer.pins),
        )

    @property
    def statuses(self) -> dict[str, SyncStatus]:
        """How far each living ingress has followed the desired state."""
        return self._replicas.sync_statuses(time.monotonic()) | {self._id: self.status}

    async def amend(self, change: Callable[[DesiredState], DesiredState]) -> DesiredState:
        """Changes the desired state, and follows it. `change` runs on another thread, perhaps repeatedly."""
        try:
            async with asyncio.timeout(self._replicas.timeout):
                desired = await asyncio.to_thread(self.cell.amend, change)
        except TimeoutError:
            raise Refusal("Ray's key-value store does not answer.", status=503) from None
        self.follow(desired)
        return desired

    def follow(self, desired: DesiredState) -> None:
        """To be called often, since the pause for a swap of the weights lapses even if nothing is read."""
        is_news, latest = self._replicas.follow(desired), self._replicas.desired
        self._dispatcher.changeover.follow(latest.turns_in_force, time.monotonic())
        if is_news:
            self._follow_change(desired)
        self._dispatcher.pause.follow(latest.pause_in_force, time.monotonic())
        if latest.stop_at is not None and (time.time() > latest.stop_at or latest.pause == PauseMode.KEEP):
            self._dispatcher.fail_all(STOPPING)

    def _follow_change(self, desired: DesiredState) -> None:
        def abort(request_ids: tuple[str, ...] | None) -> int:
            return sum(each.abort(request_ids) for each in self._front_ends.values())

        self._aborted = {
            task.id: self._aborted[task.id] if task.id in self._aborted else abort(task.request_ids)
            for task in desired.aborts
        }
        for revision, front_end in self._front_ends.items():
            front_end.offer_adapters(desired.on(revision.base).adapters.values())

    async def refresh(self) -> DesiredState:
        """Reads the desired state, and clears away the tasks whose time is over."""
        in_use = {task_id for status in self.statuses.values() for task_id in status.adapters_in_use}
        return await self.amend(lambda desired: desired.tidied(in_use))

    @property
    def is_untidy(self) -> bool:
        desired = self._replicas.desired
        return bool(desired.aborts or desired.proposals or desired.retired)

    async def await_ingresses(self, desired: DesiredState) -> list[str]:
        """Waits until all ingresses follow it, since the next request may reach any. Gives the late ones."""
        return await self._await(desired, lambda _: True, self._replicas.timeout)

    async def await_pause(self, desired: DesiredState, seconds: float) -> list[str]:
        """Waits until all ingresses follow it, and have no request on a replica. Gives the late ones."""
        return await self._await(desired, lambda status: status.paused, seconds)

    async def await_old_calls(self, desired: DesiredState, seconds: float) -> list[str]:
        return await self._await(desired, lambda status: not status.has_old_calls, seconds)

    async def _await(
        self, desired: DesiredState, is_done: Callable[[SyncStatus], bool], seconds: float
    ) -> list[str]:
        return await wait_for_none(
            lambda: [
                name
                for name, each in self.statuses.items()
                if each.serial < desired.serial or not is_done(each)
            ],
            seconds,
        )


async def wait_for_none(laggards: Callable[[], list[str]], seconds: float) -> list[str]:
    """Waits until `laggards` names nobody, and gives those that it still names when the time is up."""
    deadline = time.monotonic() + seconds
    while (left := laggards()) and time.monotonic() < deadline:
        await asyncio.sleep(_WAIT_SECONDS)
    return left
