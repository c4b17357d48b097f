"""A change is first proposed, then tried by every replica, and only then committed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from podline.cluster.ingress.state_sync import StateSync, wait_for_none
from podline.cluster.routing.replica_set import GENERATING, ReplicaHandle, ReplicaSet
from podline.cluster.state.calls import Commit
from podline.cluster.state.catalog import REPLACING
from podline.cluster.state.desired import DesiredState
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.protocol.admin_tasks import AdapterTask, AdminTask, WeightsTask
from podline.workers.protocol.replica_messages import Refusal

_LEASE_TIMEOUTS = 3  # failure timeouts for which a proposal outlives its ingress
# Reading files can take minutes, and must not take the threads on which the registry is read.
_VETTERS = ThreadPoolExecutor(4, "vetting")


class Proposals:
    def __init__(
        self, replicas: ReplicaSet, sync: StateSync, ask_controller: Callable[[Commit], Awaitable[object]]
    ) -> None:
        self._replicas = replicas
        self._sync = sync
        self._ask_controller = ask_controller

    def ready(self) -> list[ReplicaHandle]:
        """Those of weights that a roll-out has replaced only finish their requests."""
        base = self._replicas.desired.base
        return [
            each for each in self._replicas.connected.values() if each.is_ready and each.revision.base == base
        ]

    def foundation(self) -> tuple[str, ReplicaSpec]:
        """The first weights that a change is for, and what it has to fit."""
        lead = self._replicas.revisions.lead
        if lead.base != self._replicas.desired.base:
            raise Refusal(REPLACING, status=409)
        return lead.base, lead.pools.generating

    async def store(self, base: str, task: AdapterTask | WeightsTask | str) -> DesiredState:
        await self._ask_controller(Commit(self._replicas.name, base, task))
        return await self._sync.refresh()

    @contextlib.asynccontextmanager
    async def proposed(self, task: AdminTask) -> AsyncIterator[DesiredState]:
        """A proposal is also the lock on its subject."""

        def extend(desired: DesiredState) -> DesiredState:
            end = time.time() + _LEASE_TIMEOUTS * self._replicas.timeout
            return replace(desired, proposals=desired.proposals | {task: end})

        def propose(desired: DesiredState) -> DesiredState:
            if _subject(task) in map(_subject, desired.proposals):
                raise Refusal(f"Another call is busy with {_subject(task)}.", status=409)
            return extend(desired)

        async def renew() -> None:
            while True:
                await asyncio.sleep(self._replicas.timeout / 2)
                with contextlib.suppress(Refusal):
                    await self.amend_under(task, extend)

        desired = await self._sync.amend(propose)
        renewal = asyncio.create_task(renew())
        try:
            yield desired
        finally:
            renewal.cancel()
            await self._sync.amend(lambda desired: desired.without_proposal(task))

    async def amend_under(
        self, task: AdminTask, change: Callable[[DesiredState], DesiredState]
    ) -> DesiredState:
        def checked(desired: DesiredState) -> DesiredState:
            if desired.proposals.get(task, 0) < time.time():
                raise Refusal(f"This ingress stalled, and lost its lock on {_subject(task)}.", status=503)
            return change(desired)

        return await self._sync.amend(checked)

    async def tried_everywhere(self, task: AdapterTask | WeightsTask, seconds: float) -> None:
        def trying() -> list[str]:
            if not self._replicas.ready(GENERATING):
                if self._replicas.revisions.may_idle:  # The proposal wakes it.
                    return ["The model's first replica"]
                raise Refusal("No replica is ready, so nothing has changed.", status=503)
            records = [replica.record for replica in self.ready()]
            if task.arrays and not any(
                task.id in each.holds or each.pipeline_name == task.arrays.receiver for each in records
            ):
                raise Refusal("The replica that had the arrays was lost, so nothing has changed.", status=503)
            for record in records:
                if (outcome := record.outcomes.get(task.id)) and outcome.error:
                    raise Refusal(f"Replica {record.id} can't load {_subject(task)}: {outcome.error}")
            return [record.id for record in records if task.id not in record.outcomes]

        if slow := await wait_for_none(trying, seconds):
            message = f"{', '.join(slow)} did not read {_subject(task)} within {seconds:g} s"
            raise Refusal(f"{message}, so nothing has changed.", status=504)


def _subject(task: AdminTask) -> str:
    if isinstance(task, AdapterTask):
        return f"the adapter {task.name!r}"
    return "the weights" if isinstance(task, WeightsTask) else "the profiler"


async def vetted[T](seconds: float, vet: Callable[[], T]) -> T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(_VETTERS.submit(vet)), seconds)
    except SetupError as error:
        raise Refusal(str(error)) from None
    except TimeoutError:
        raise Refusal(f"The files could not be read within {seconds:g} s.", status=504) from None
