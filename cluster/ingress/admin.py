"""Changes a running model.

Adapters, weights and profiles are tasks: one is proposed, tried by every replica, and then committed. The
rest is what a training loop does between rollouts: pauses, resumes, aborts, and clears the prefix caches.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from podline.cluster.config.serve import LoraModule
from podline.cluster.config.vetting import vet_adapter, vet_checkpoint
from podline.cluster.ingress.state_sync import POLL_SECONDS, StateSync, wait_for_none
from podline.cluster.routing.replica_set import GENERATING, ReplicaHandle, ReplicaSet
from podline.cluster.state.calls import Commit
from podline.cluster.state.catalog import REPLACING
from podline.cluster.state.desired import AbortTask, DesiredState, PauseMode
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.protocol.admin_tasks import AdapterTask, AdminTask, Outcome, ProfileTask, WeightsTask
from podline.workers.protocol.replica_messages import Refusal, ResetCache

logger = logging.getLogger("ray.serve")

_ADAPTER_SECONDS = 300
_EXPORT_SECONDS = 120  # for writing a profile's last traces
_LEASE_TIMEOUTS = 3  # failure timeouts for which a proposal outlives its ingress
_ABORT_TIMEOUTS = 3  # failure timeouts for which an abort stands, so that a stalled ingress still sees it
# Reading files can take minutes, and must not take the threads on which the registry is read.
_VETTERS = ThreadPoolExecutor(4, "vetting")


class Admin:
    def __init__(
        self, replicas: ReplicaSet, sync: StateSync, ask_controller: Callable[[Commit], Awaitable[object]]
    ) -> None:
        self._replicas = replicas
        self._sync = sync
        self._ask_controller = ask_controller
        self._reset_ids = itertools.count()

    async def load_adapter(self, module: LoraModule, in_place: bool) -> None:
        (base, spec), weights = self._foundation(), self._replicas.desired.weights
        adapter = await _vetted(_ADAPTER_SECONDS, lambda: vet_adapter(module, spec, weights))
        async with self._proposed(adapter) as desired:
            if module.name in desired.adapters and not in_place:
                raise Refusal(f"The adapter {module.name!r} is loaded already. load_inplace replaces it.")
            await self._tried_everywhere(adapter, _ADAPTER_SECONDS)
            desired = await self._store(base, adapter)
        await self._sync.await_ingresses(desired)
        logger.info("Loaded the adapter %r", module.name)

    async def unload_adapter(self, name: str) -> None:
        base, _ = self._foundation()
        if name not in (await self._sync.refresh()).adapters:
            raise Refusal(f"No adapter is named {name[:256]!r}.", "lora_name", status=404)
        await self._sync.await_ingresses(await self._store(base, name))
        logger.info("Unloaded the adapter %r", name)

    async def update_weights(
        self, path: str, revision: str | None, read_seconds: float, hold_seconds: float
    ) -> tuple[int, list[str]]:
        """The new version, and the replicas that get no requests because they have yet to swap."""
        base, spec = self._foundation()
        source = await _vetted(read_seconds, lambda: vet_checkpoint(path, revision, spec))
        weights = WeightsTask(source, (await self._sync.refresh()).weights_version + 1)
        async with self._proposed(weights) as desired:
            if desired.weights_version >= weights.version:
                raise Refusal("Another update of the weights came first.", status=409)
            await self._tried_everywhere(weights, read_seconds)
            paused = await self._amend_under(weights, lambda desired: replace(desired, pause_for=weights))

            def behind() -> list[str]:
                return [r.record.id for r in self._ready() if r.status.weights_version < weights.version]

            if await self._sync.await_pause(paused, hold_seconds):
                message = f"Requests were still running after {hold_seconds:g} s, so nothing has changed."
                raise Refusal(message, "hold_timeout", status=504)
            await self._store(base, weights)
            logger.info("Version %d of the weights is %r", weights.version, source.name)
            return weights.version, await wait_for_none(behind, self._replicas.timeout)

    async def profile(self, task: ProfileTask) -> dict[str, Outcome]:
        """By replica. One that fails or is lost doesn't spoil the others' traces."""
        if not (replicas := [replica.record.id for replica in self._ready()]):
            raise Refusal("No replica is ready.", status=503)
        outcomes: dict[str, Outcome] = {}

        def tracing() -> list[str]:
            records = [replica.record for replica in self._ready()]
            outcomes.update({r.id: r.outcomes[task.id] for r in records if task.id in r.outcomes})
            return [r.id for r in records if r.id in replicas and r.id not in outcomes]

        async with self._proposed(task):
            await wait_for_none(tracing, task.seconds + _EXPORT_SECONDS)
        return dict.fromkeys(replicas, Outcome(task.id, "It did not report its traces.")) | outcomes

    async def is_paused(self) -> bool:
        return (await self._sync.refresh()).pause is not None

    async def pause(self, mode: PauseMode, clear_cache: bool, seconds: float) -> None:
        """Returns once nothing runs. If that takes too long, the server stays paused."""
        deadline, aborts = time.monotonic() + seconds, [self._abort_task(None)] * (mode == PauseMode.ABORT)
        desired = await self._sync.amend(
            lambda now: replace(_with_pause(now, mode), aborts=(*now.aborts, *aborts))
        )
        late = f"after {seconds:g} s. The server is paused, and another call goes on waiting."
        if await self._sync.await_pause(desired, seconds):
            raise Refusal(f"Requests were still running {late}", "timeout", status=504)
        while clear_cache and not await self.reset_caches(running_too=False, tiers_too=True):
            if self._replicas.desired.pause is None:
                raise Refusal("Another call has resumed the server.", status=409)
            if time.monotonic() > deadline:
                raise Refusal(f"Cached pages were still in use {late}", "timeout", status=504)
            await asyncio.sleep(POLL_SECONDS)

    async def resume(self) -> None:
        await self._everywhere(await self._sync.amend(lambda desired: _with_pause(desired, None)))

    async def abort(self, request_ids: Sequence[str] | None) -> int:
        """Ends the requests with these ids, or with None all, and gives how many sequences that was."""
        task = self._abort_task(request_ids)
        await self._everywhere(await self._sync.amend(lambda now: replace(now, aborts=(*now.aborts, task))))
        return sum(status.aborted.get(task.id, 0) for status in self._sync.statuses.values())

    async def reset_caches(self, running_too: bool, tiers_too: bool) -> bool:
        """Says whether every replica could. One that starts later, or is lost, has nothing cached."""
        replicas = [each for each in self._replicas.connected.values() if not each.has_left]
        message = ResetCache(next(self._reset_ids), running_too, tiers_too)
        for replica in replicas:
            replica.send(message)

        def silent() -> list[str]:
            return [
                each.record.id for each in replicas if not (each.is_lost or message.id in each.cache_resets)
            ]

        await wait_for_none(silent, self._replicas.revisions.lead.config.step_timeout)
        answers = [each.cache_resets.pop(message.id, each.is_lost) for each in replicas]
        return all(answers)

    def _abort_task(self, request_ids: Sequence[str] | None) -> AbortTask:
        chosen = None if request_ids is None else tuple(request_ids)
        return AbortTask(secrets.randbits(62), chosen, time.time() + _ABORT_TIMEOUTS * self._replicas.timeout)

    async def _everywhere(self, desired: DesiredState) -> None:
        if slow := await self._sync.await_ingresses(desired):
            raise Refusal(f"The call stands, but {', '.join(slow)} has yet to follow it.", status=504)

    def _ready(self) -> list[ReplicaHandle]:
        """Those of weights that a roll-out has replaced only finish their requests."""
        base = self._replicas.desired.base
        return [
            each for each in self._replicas.connected.values() if each.is_ready and each.revision.base == base
        ]

    def _foundation(self) -> tuple[str, ReplicaSpec]:
        """The first weights that a change is for, and what it has to fit."""
        lead = self._replicas.revisions.lead
        if lead.base != self._replicas.desired.base:
            raise Refusal(REPLACING, status=409)
        return lead.base, lead.pools.generating

    async def _store(self, base: str, task: AdapterTask | WeightsTask | str) -> DesiredState:
        await self._ask_controller(Commit(self._replicas.name, base, task))
        return await self._sync.refresh()

    @contextlib.asynccontextmanager
    async def _proposed(self, task: AdminTask) -> AsyncIterator[DesiredState]:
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
                    await self._amend_under(task, extend)

        desired = await self._sync.amend(propose)
        renewal = asyncio.create_task(renew())
        try:
            yield desired
        finally:
            renewal.cancel()
            await self._sync.amend(lambda desired: desired.without_proposal(task))

    async def _amend_under(
        self, task: AdminTask, change: Callable[[DesiredState], DesiredState]
    ) -> DesiredState:
        def checked(desired: DesiredState) -> DesiredState:
            if desired.proposals.get(task, 0) < time.time():
                raise Refusal(f"This ingress stalled, and lost its lock on {_subject(task)}.", status=503)
            return change(desired)

        return await self._sync.amend(checked)

    async def _tried_everywhere(self, task: AdminTask, seconds: float) -> None:
        def trying() -> list[str]:
            if not self._replicas.ready(GENERATING):
                if self._replicas.revisions.may_idle:  # The proposal wakes it.
                    return ["The model's first replica"]
                raise Refusal("No replica is ready, so nothing has changed.", status=503)
            records = [replica.record for replica in self._ready()]
            for record in records:
                if (outcome := record.outcomes.get(task.id)) and outcome.error:
                    raise Refusal(f"Replica {record.id} can't load {_subject(task)}: {outcome.error}")
            return [record.id for record in records if task.id not in record.outcomes]

        if slow := await wait_for_none(trying, seconds):
            message = f"{', '.join(slow)} did not read {_subject(task)} within {seconds:g} s"
            raise Refusal(f"{message}, so nothing has changed.", status=504)


def _with_pause(desired: DesiredState, mode: PauseMode | None) -> DesiredState:
    if desired.is_updating and desired.pause not in (None, mode):
        raise Refusal("The weights are being swapped. Try again when that call has returned.", status=409)
    return replace(desired, pause=mode)


def _subject(task: AdminTask) -> str:
    if isinstance(task, AdapterTask):
        return f"the adapter {task.name!r}"
    return "the weights" if isinstance(task, WeightsTask) else "the profiler"


async def _vetted[T](seconds: float, vet: Callable[[], T]) -> T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(_VETTERS.submit(vet)), seconds)
    except SetupError as error:
        raise Refusal(str(error)) from None
    except TimeoutError:
        raise Refusal(f"The files could not be read within {seconds:g} s.", status=504) from None
