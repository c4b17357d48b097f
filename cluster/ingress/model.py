"""One model at one ingress: its replicas and its queue, behind a front end for each of its revisions."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from podline.cluster.config.revision import Revision
from podline.cluster.ingress.admin import Admin
from podline.cluster.ingress.history_sync import HistorySync
from podline.cluster.ingress.links import ReplicaLinks, Spawn
from podline.cluster.ingress.metrics import Metrics
from podline.cluster.ingress.proposals import Proposals
from podline.cluster.ingress.state_sync import StateSync
from podline.cluster.ingress.updates import Updates
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.fronts import Fronts
from podline.cluster.routing.limits import Limits
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.calls import Commit
from podline.cluster.state.catalog import Listing
from podline.cluster.state.records import Report, Totals
from podline.cluster.state.registry import Registry
from podline.workers.protocol.replica_messages import Sink

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd


class ServedModel:
    def __init__(
        self,
        ingress_id: str,
        registry: Registry,
        first: Revision,
        sink: Sink,
        limits: Limits,
        spawn: Spawn,
        ask_controller: Callable[[Commit], Awaitable[object]],
    ) -> None:
        """It serves once `add` has given it the front end of `first`, whose sink that is."""
        self.replicas = replicas = ReplicaSet(first)
        self.dispatcher = dispatcher = Dispatcher(replicas, sink, limits)
        self.front_ends: dict[Revision, FrontEnd] = {}
        self.links = ReplicaLinks(replicas, dispatcher, spawn)
        self.sync = StateSync(
            ingress_id, registry.desired(replicas.name), replicas, dispatcher, self.front_ends
        )
        self.history = HistorySync(ingress_id, registry.history(replicas.name), replicas, dispatcher)
        proposals = Proposals(replicas, self.sync, ask_controller)
        self.admin = Admin(replicas, self.sync, proposals)
        self.updates = Updates(replicas, self.sync, proposals)
        self.metrics = Metrics(dispatcher)
        self._spawn = spawn
        self._loops: dict[Revision, asyncio.Task[None]] = {}
        self._fronts = Fronts(replicas, dispatcher)

    @property
    def lead(self) -> "FrontEnd":
        revisions = self.replicas.revisions
        return self.front_ends[revisions.known[revisions.open[-1]] if revisions.open else revisions.lead]

    def add(self, revision: Revision, front_end: "FrontEnd", listing: Listing) -> None:
        self.front_ends[revision], self._loops[revision] = front_end, self._spawn(front_end.run())
        front_end.offer_adapters(self.replicas.desired.on(revision.base).adapters.values())
        self._fronts.add(revision, front_end.outputs, listing, time.monotonic())

    def follow(self, listing: Listing) -> None:
        for revision in self._fronts.follow(listing, time.monotonic()):
            self._drop(revision)

    @property
    def is_spent(self) -> bool:
        return self._fronts.are_spent(time.monotonic())

    def close(self) -> None:
        self.links.close()
        for revision in list(self.front_ends):
            self._drop(revision)
        self._fronts = Fronts(self.replicas, self.dispatcher)  # A front end that is being built may yet come.

    def answering_to(self, name: str | None) -> list[int]:
        return self._fronts.answering_to(name)

    def weights_of(self, number: int, name: str | None) -> str:
        """The same for as long as a request for this name would get the same answer."""
        revision = self.replicas.revisions.known[number]
        desired = self.replicas.desired.on(revision.base)
        adapter = desired.adapters.get(name or "")
        return f"{revision.answers} {desired.weights_version} {adapter.digest if adapter else ''}"

    @contextlib.contextmanager
    def calling(self, number: int) -> Iterator["FrontEnd"]:
        self._fronts.begin_call(number)
        try:
            yield self.front_ends[self.replicas.revisions.known[number]]
        finally:
            self._fronts.end_call(number, time.monotonic())

    def totals(self) -> Totals:
        return replace(
            self.dispatcher.totals, time=time.monotonic(), queued=self.dispatcher.placer.waiting.live
        )

    def report(self, totals: Totals) -> Report:
        return self._fronts.report(self.sync.status, totals, time.monotonic())

    def _drop(self, revision: Revision) -> None:
        self._loops.pop(revision).cancel()
        self.front_ends.pop(revision).shut_down()
