"""A model's front ends at one ingress: the calls that each has, and when it can go.

A front end outlasts its revision's listing for as long as a call or a replica still needs it.
"""

import math
from collections import Counter

from podline.cluster.config.revision import Revision
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.catalog import Listing
from podline.cluster.state.records import Report, SyncStatus, Totals
from podline.workers.protocol.replica_messages import Sink

_LINGER_SECONDS = 3  # for which a call that has ended still counts, so that no look at the ingress misses it


class Fronts:
    def __init__(self, replicas: ReplicaSet, dispatcher: Dispatcher) -> None:
        self._replicas, self._dispatcher = replicas, dispatcher
        self._sinks: dict[Revision, Sink] = {}
        self._listing = Listing()
        self._calls: Counter[int] = Counter()  # by revision
        self._last_calls: dict[int, float] = {}

    def add(self, revision: Revision, sink: Sink, listing: Listing, now: float) -> None:
        self._sinks[revision], self._listing = sink, listing
        self._dispatcher.follow_listing(listing, self._sinks, now)

    def follow(self, listing: Listing, now: float) -> list[Revision]:
        """Gives the revisions whose front ends are to be shut down. One always stays."""
        is_new, self._listing = listing != self._listing, listing
        spent = [each for each in self._sinks if self._is_spent(each, now)][: len(self._sinks) - 1]
        for revision in spent:
            del self._sinks[revision], self._calls[revision.number]
            self._last_calls.pop(revision.number, None)
        if is_new or spent:
            self._dispatcher.follow_listing(listing, self._sinks, now)
        return spent

    def are_spent(self, now: float) -> bool:
        """Whether the model has been removed, and nothing here needs it any more."""
        return not self._listing.revisions and all(self._is_spent(each, now) for each in self._sinks)

    def answering_to(self, name: str | None) -> list[int]:
        """The open revisions that have this name, or an adapter of it. All answer to None."""
        revisions, desired = self._replicas.revisions, self._replicas.desired
        return [
            number
            for number in revisions.open
            if name is None
            or name in (each := revisions.known[number]).config.names
            or name in desired.on(each.base).adapters
        ]

    def begin_call(self, number: int) -> None:
        self._calls[number] += 1

    def end_call(self, number: int, now: float) -> None:
        self._calls[number] -= 1
        self._last_calls[number] = now

    def report(self, status: SyncStatus, totals: Totals, now: float) -> Report:
        replicas = self._replicas
        return Report(
            status,
            totals,
            is_busy=any(self._is_busy(each, now) for each in self._calls)
            or bool(replicas.desired.proposals)
            or replicas.desired.has_arrays,
            revisions=frozenset(replicas.revisions.known),
            linked=frozenset(name for name, each in replicas.connected.items() if each.is_ready),
            holds=replicas.revisions.holds(number for number, count in self._calls.items() if count),
        )

    def _is_busy(self, number: int, now: float) -> bool:
        return bool(self._calls[number]) or now < self._last_calls.get(number, -math.inf) + _LINGER_SECONDS

    def _is_spent(self, revision: Revision, now: float) -> bool:
        number = revision.number
        if number in self._listing.revisions or self._is_busy(number, now):
            return False
        # Calls of others may have moved to its replicas, which are known by it.
        is_alone = [each.build for each in self._sinks].count(revision.build) == 1
        if is_alone and any(r.record.build == revision.build for r in self._replicas.connected.values()):
            return False
        return all(request.job.revision != number for request in self._dispatcher.requests.values())
