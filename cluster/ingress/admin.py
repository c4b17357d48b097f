"""Pauses, sleep, aborts, profiles and the clearing of caches, for one running model."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from podline.cluster.ingress.proposals import Proposals
from podline.cluster.ingress.state_sync import POLL_SECONDS, StateSync, wait_for_none
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import AbortTask, DesiredState, PauseMode
from podline.workers.protocol.admin_tasks import (
    AWAKE,
    KV_CACHE,
    WEIGHTS,
    Outcome,
    ProfileTask,
    Sleep,
)
from podline.workers.protocol.replica_messages import Refusal, ResetCache

_EXPORT_SECONDS = 120  # for writing a profile's last traces
_ABORT_TIMEOUTS = 3  # failure timeouts for which an abort stands, so that a stalled ingress still sees it


class Admin:
    def __init__(self, replicas: ReplicaSet, sync: StateSync, proposals: Proposals) -> None:
        self._replicas = replicas
        self._sync = sync
        self._proposals = proposals
        self._reset_ids = itertools.count()

    async def profile(self, task: ProfileTask) -> dict[str, Outcome]:
        """By replica. One that fails or is lost doesn't spoil the others' traces."""
        if not (replicas := [replica.record.id for replica in self._proposals.ready()]):
            raise Refusal("No replica is ready.", status=503)
        outcomes: dict[str, Outcome] = {}

        def tracing() -> list[str]:
            records = [replica.record for replica in self._proposals.ready()]
            outcomes.update({r.id: r.outcomes[task.id] for r in records if task.id in r.outcomes})
            return [r.id for r in records if r.id in replicas and r.id not in outcomes]

        async with self._proposals.proposed(task):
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

    async def sleep(self, level: int, mode: PauseMode, clears_tiers: bool, seconds: float) -> None:
        """Level 0 only pauses."""
        sleep = Sleep(frozenset({WEIGHTS, KV_CACHE} if level else ()), level, clears_tiers)

        def fall_asleep(desired: DesiredState) -> DesiredState:
            if desired.pause is None:
                raise Refusal("Another call has resumed the server.", status=409)
            if desired.sleep.parts and desired.sleep.level != level:
                raise Refusal(
                    f"The server is asleep at level {desired.sleep.level}. Wake it up first.", status=409
                )
            return replace(desired, sleep=sleep) if level else desired

        await self.pause(mode, False, seconds)
        await self._await_sleep(await self._sync.amend(fall_asleep), seconds)

    async def wake_up(self, parts: Collection[str], seconds: float) -> bool:
        """Says whether all is awake, and then resumes."""

        def wake(desired: DesiredState) -> DesiredState:
            left = desired.sleep.parts.difference(parts)
            return replace(desired, sleep=desired.sleep._replace(parts=left) if left else AWAKE)

        await self._await_sleep(desired := await self._sync.amend(wake), seconds)
        if desired.sleep == AWAKE:
            await self.resume()
        return desired.sleep == AWAKE

    async def _await_sleep(self, desired: DesiredState, seconds: float) -> None:
        def late() -> list[str]:
            return [each.record.id for each in self._proposals.ready() if each.status.sleep != desired.sleep]

        if slow := await wait_for_none(late, seconds):
            raise Refusal(
                f"The call stands, but {', '.join(slow)} has yet to follow it.", "timeout", status=504
            )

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


def _with_pause(desired: DesiredState, mode: PauseMode | None) -> DesiredState:
    if desired.is_updating and desired.pause not in (None, mode):
        raise Refusal("The weights are being swapped. Try again when that call has returned.", status=409)
    if desired.sleep.parts and mode is None:
        raise Refusal("The server is asleep, and /wake_up resumes it.", status=409)
    return replace(desired, pause=mode)
