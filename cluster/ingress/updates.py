"""Gives a running model other adapters and weights, from files or from arrays that a trainer has uploaded."""

import logging
from dataclasses import replace
from typing import NamedTuple

import msgspec

from podline.cluster.config.serve import LoraModule
from podline.cluster.config.vetting import vet_adapter, vet_checkpoint, vet_name
from podline.cluster.ingress.proposals import Proposals, vetted
from podline.cluster.ingress.state_sync import StateSync, wait_for_none
from podline.cluster.routing.changeover import plan_turns
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import Turns
from podline.cluster.state.records import Record
from podline.workers.protocol.admin_tasks import ONLY_IN_MEMORY, AdapterTask, Arrays, WeightsTask
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

ADAPTER_SECONDS = 300


class Files(NamedTuple):
    path: str
    revision: str | None = None


class Uploaded(NamedTuple):
    id: int
    receiver: str
    names: str  # a digest
    adapter_config: str = ""


class Updates:
    def __init__(self, replicas: ReplicaSet, sync: StateSync, proposals: Proposals) -> None:
        self._replicas, self._sync, self._proposals = replicas, sync, proposals

    async def choose_receiver(self, seconds: float) -> Record:
        """The replica that a trainer is to send its arrays to: if there is one, a holder of the last ones."""
        self._proposals.foundation()
        if self._replicas.revisions.may_idle:
            await wait_for_none(lambda: [] if self._proposals.ready() else ["any"], seconds)
        last = (await self._sync.refresh()).weights
        if not (ready := self._proposals.ready()):
            raise Refusal("No replica is ready, so nothing has changed.", status=503)
        return min(
            ready, key=lambda each: (bool(last and last.id not in each.record.holds), each.requests)
        ).record

    async def load_adapter(
        self,
        name: str,
        given: Files | Uploaded,
        in_place: bool,
        label: str = "",
        seconds: float = ADAPTER_SECONDS,
    ) -> None:
        (base, spec), weights = self._proposals.foundation(), self._replicas.desired.weights
        if isinstance(given, Files):
            module = LoraModule(name=name, path=given.path)
            adapter = await vetted(
                seconds, lambda: vet_adapter(module, spec, weights, revision=given.revision)
            )
        else:
            await vetted(seconds, lambda: vet_name(name, spec))
            arrays = Arrays(given.receiver, adapter_config=given.adapter_config)
            adapter = AdapterTask(name, ONLY_IN_MEMORY, f"{given.id:x}", arrays=arrays, id=given.id)
        async with self._proposals.proposed(
            adapter := msgspec.structs.replace(adapter, label=label)
        ) as desired:
            if name in desired.adapters and not in_place:
                raise Refusal(f"The adapter {name!r} is loaded already. load_inplace replaces it.")
            await self._proposals.tried_everywhere(adapter, seconds)
            desired = await self._proposals.store(base, adapter)
        await self._sync.await_ingresses(desired)
        logger.info("Loaded the adapter %r", name)

    async def unload_adapter(self, name: str) -> None:
        base, _ = self._proposals.foundation()
        if name not in (await self._sync.refresh()).adapters:
            raise Refusal(f"No adapter is named {name[:256]!r}.", "lora_name", status=404)
        await self._sync.await_ingresses(await self._proposals.store(base, name))
        logger.info("Unloaded the adapter %r", name)

    async def update_weights(
        self, given: Files | Uploaded, label: str, read_seconds: float, hold_seconds: float
    ) -> tuple[int, list[str]]:
        """The new version, and the replicas that get no requests because they have yet to swap."""
        base, spec = self._proposals.foundation()
        if isinstance(given, Files):
            source = await vetted(read_seconds, lambda: vet_checkpoint(*given, spec))
            weights = WeightsTask(source, (await self._sync.refresh()).weights_version + 1, label)
        else:
            last = (await self._sync.refresh()).weights or WeightsTask(spec.source, 0)
            weights = WeightsTask(
                last.source, last.version + 1, label, _arrays_after(last, given), id=given.id
            )
        async with self._proposals.proposed(weights) as desired:
            if desired.weights_version >= weights.version:
                raise Refusal("Another update of the weights came first.", status=409)
            await self._proposals.tried_everywhere(weights, read_seconds)
            if not self._replicas.desired.pause and (turns := plan_turns(self._proposals.ready(), weights)):
                await self._change_in_turn(base, turns, read_seconds, hold_seconds)
            else:
                await self._change_at_once(base, weights, hold_seconds)
        logger.info(
            "Version %d of the weights is %r",
            weights.version,
            label or ("arrays" if weights.arrays else weights.source.name),
        )
        return weights.version, await wait_for_none(lambda: self._behind(weights), self._replicas.timeout)

    async def _change_in_turn(
        self, base: str, turns: Turns, swap_seconds: float, hold_seconds: float
    ) -> None:
        amend, weights = self._proposals.amend_under, turns.task

        def busy() -> list[str]:
            first = (each for each in self._proposals.ready() if each.record.id in turns.first)
            return [each.record.id for each in first if each.status.holds_requests]

        await self._sync.await_ingresses(await amend(weights, lambda desired: replace(desired, turns=turns)))
        if await wait_for_none(busy, hold_seconds):
            raise _outlasted(hold_seconds)
        await self._proposals.store(base, weights)
        await wait_for_none(
            lambda: [each for each in self._behind(weights) if each in turns.first], swap_seconds
        )
        opened = await amend(weights, lambda desired: replace(desired, turns=turns._replace(is_open=True)))
        await self._sync.await_ingresses(opened)
        await self._sync.await_old_calls(opened, hold_seconds)

    async def _change_at_once(self, base: str, weights: WeightsTask, hold_seconds: float) -> None:
        paused = await self._proposals.amend_under(
            weights, lambda desired: replace(desired, pause_for=weights)
        )
        if await self._sync.await_pause(paused, hold_seconds):
            raise _outlasted(hold_seconds)
        await self._proposals.store(base, weights)
        await wait_for_none(lambda: self._behind(weights), self._replicas.timeout)

    def _behind(self, weights: WeightsTask) -> list[str]:
        return [
            each.record.id
            for each in self._proposals.ready()
            if each.status.weights_version < weights.version
        ]


def _arrays_after(last: WeightsTask, given: Uploaded) -> Arrays:
    """With the same names as the last ones, they replace those whole, even if those are lost."""
    if last.arrays and last.arrays.names != given.names:
        return Arrays(given.receiver, last.files_version, builds_on=last.id)
    return Arrays(given.receiver, last.files_version, names=given.names)


def _outlasted(seconds: float) -> Refusal:
    return Refusal(
        f"Requests were still running after {seconds:g} s, so nothing has changed.",
        "hold_timeout",
        status=504,
    )
