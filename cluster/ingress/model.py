"""One model at one ingress: its replicas and its queue, behind a front end for each of its revisions."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from podline.cluster.config.revision import Revision
from podline.cluster.ingress.admin import Admin
from podline.cluster.ingress.history_sync import HistorySync
from podline.cluster.ingress.links import ReplicaLinks, Spawn
from podline.cluster.ingress.metrics import Metrics
from podline.cluster.ingress.state_sync import StateSync
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.calls import Commit
from podline.cluster.state.catalog import Listing
from podline.cluster.state.records import Report, Totals
from podline.cluster.state.registry import Registry
from podline.workers.protocol.replica_messages import Sink

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

_LINGER_SECONDS = 3  # for which a call that has ended still counts, so that no look at the ingress misses it


class ServedModel:
    def __init__(
        self,
        ingress_id: str,
        registry: Registry,
        first: Revision,
        sink: Sink,
        spawn: Spawn,
        ask_controller: Callable[[Commit], Awaitable[object]],
    ) -> None:
        """It serves once `add` has given it the front end of `first`, whose sink that is."""
        self.replicas = replicas = ReplicaSet(first)
        self.dispatcher = dispatcher = Dispatcher(replicas, sink)
        self.front_ends: dict[Revision, FrontEnd] = {}
        self.links = ReplicaLinks(replicas, dispatcher, spawn)
        self.sync = StateSync(
            ingress_id, registry.desired(replicas.name), replicas, dispatcher, self.front_ends
        )
        self.history = HistorySync(ingress_id, registry.history(replicas.name), replicas, dispatcher)
        self.admin = Admin(replicas, self.sync, ask_controller)
        self.metrics = Metrics(dispatcher)
        self._spawn = spawn
        self._loops: dict[Revision, asyncio.Task[None]] = {}
        self._listing = Listing()
        self._calls: Counter[int] = Counter()  # by revision
        self._last_calls: dict[int, float] = {}

    @property
    def lead(self) -> "FrontEnd":
        revisions = self.replicas.revisions
        return self.front_ends[revisions.known[revisions.open[-1]] if revisions.open else revisions.lead]

    def add(self, revision: Revision, front_end: "FrontEnd", listing: Listing) -> None:
        self.front_ends[revision], self._loops[revision] = front_end, self._spawn(front_end.run())
        front_end.offer_adapters(self.replicas.desired.on(revision.base).adapters.values())
        self._follow(listing)

    def follow(self, listing: Listing) -> None:
        """A revision that is no longer listed stays until its last call has ended."""
        if listing != self._listing:
            self._follow(listing)
        if len(self.front_ends) > 1 and (spent := [each for each in self.front_ends if self._is_spent(each)]):
            for revision in spent[: len(self.front_ends) - 1]:
                self._drop(revision)
            self._follow(listing)

    @property
    def is_spent(self) -> bool:
        return not self._listing.revisions and all(map(self._is_spent, self.front_ends))

    def close(self) -> None:
        self.links.close()
        for revision in list(self.front_ends):
            self._drop(revision)

    def answering_to(self, name: str | None) -> list[int]:
        """The open revisions that have this name, or an adapter of it. All answer to None."""
        revisions, desired = self.replicas.revisions, self.replicas.desired
        return [
            number
            for number in revisions.open
            if name is None
            or name in (each := revisions.known[number]).config.names
            or name in desired.on(each.base).adapters
        ]

    @contextlib.contextmanager
    def calling(self, number: int) -> Iterator["FrontEnd"]:
        self._calls[number] += 1
        try:
            yield self.front_ends[self.replicas.revisions.known[number]]
        finally:
            self._calls[number] -= 1
            self._last_calls[number] = time.monotonic()

    def totals(self) -> Totals:
        return replace(
            self.dispatcher.totals, time=time.monotonic(), queued=len(self.dispatcher.placer.waiting)
        )

    def report(self, totals: Totals) -> Report:
        replicas, with_calls = self.replicas, [number for number, count in self._calls.items() if count]
        return Report(
            self.sync.status,
            totals,
            any(map(self._is_busy, self._calls)) or bool(replicas.desired.proposals),
            frozenset(replicas.revisions.known),
            frozenset(name for name, each in replicas.connected.items() if each.is_ready),
            replicas.revisions.holds(with_calls),
        )

    def _follow(self, listing: Listing) -> None:
        self._listing = listing
        sinks = {revision: front_end.outputs for revision, front_end in self.front_ends.items()}
        self.dispatcher.follow_listing(listing, sinks, time.monotonic())

    def _is_busy(self, number: int) -> bool:
        return (
            bool(self._calls[number]) or time.monotonic() < self._last_calls.get(number, 0) + _LINGER_SECONDS
        )

    def _is_spent(self, revision: Revision) -> bool:
        number, requests = revision.number, self.dispatcher.requests.values()
        if number in self._listing.revisions or self._is_busy(number):
            return False
        # Calls of others may have moved to its replicas, which are known by it.
        builds = [each.build for each in self.front_ends]
        is_linked = any(each.record.build == revision.build for each in self.replicas.connected.values())
        return not (is_linked and builds.count(revision.build) == 1) and all(
            r.job.revision != number for r in requests
        )

    def _drop(self, revision: Revision) -> None:
        self._loops.pop(revision).cancel()
        self._calls.pop(revision.number, None)
        self._last_calls.pop(revision.number, None)
        self.front_ends.pop(revision).shut_down()
