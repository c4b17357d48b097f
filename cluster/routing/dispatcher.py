"""Sees each request through to its end, whatever happens to the replicas on the way.

It remembers every request's tokens, so that another replica can go on from where one stopped.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from podline.cluster.config.pools import Topology
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.metrics import Metrics
from podline.cluster.routing.replica_set import Fleet, Member
from podline.cluster.routing.router import Router, prefix_keys
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_transfer import KVTicket
from podline.workers.protocol.replica_messages import (
    Abandon,
    Abort,
    Declined,
    Job,
    LeaseEnded,
    Outputs,
    Prefill,
    Prefilled,
    Received,
    Sink,
    Status,
    Submit,
    Wanted,
)


@dataclass(eq=False)
class Flight:
    job: Job
    output: list[int] = field(default_factory=list)
    replica: Member | None = None  # where it generates
    prefiller: Member | None = None  # where its prompt runs, or its pages wait
    keys: list[int] = field(default_factory=list)
    weights_version: int = 0  # that its output comes from
    may_use_prefill_pool: bool = True
    deadline: float = 0.0  # while it waits for a replica
    # A request that was in a crash is a suspect until it next yields a token. Suspects go to a replica
    # one at a time, so that a second crash has only one request to blame.
    suspect_since: float | None = None


class Dispatcher:
    def __init__(self, config: ServeConfig, topology: Topology, fleet: Fleet, metrics: Metrics) -> None:
        self._config = config
        self._role = topology.generating.role
        self._fleet = fleet
        self._metrics = metrics
        self._router = Router(topology.generating.limits.page_size, by_prefix=config.routing == "prefix")
        self.flights: dict[str, Flight] = {}
        self._waiting: dict[str, Flight] = {}
        self._trials: dict[Member, Flight] = {}
        self._suspects_wait = False
        self.sink: Sink
        fleet.on_message, fleet.on_lost, fleet.on_poll = (
            self._receive,
            self._migrate_from,
            self._place_waiting,
        )

    def submit(self, job: Job) -> None:
        flight = self.flights[job.id] = Flight(job, may_use_prefill_pool=not job.scores_prompt)
        self._wait(flight)
        self._place(flight)

    def abort(self, request_ids: list[str]) -> None:
        for flight in filter(None, map(self.flights.get, request_ids)):
            if flight.replica:
                flight.replica.link.send(Abort([flight.job.id]))
            self._end(flight)

    def _wait(self, flight: Flight) -> None:
        flight.keys = self._keys(flight)
        self._waiting[flight.job.id] = flight
        flight.deadline = time.monotonic() + self._config.recovery_timeout

    def _place_waiting(self) -> None:
        """Suspects go first and hold the others back, or each would wait out a queue of later requests."""
        self._suspects_wait = False
        for flight in sorted(self._waiting.values(), key=lambda flight: flight.suspect_since is None):
            if self._place(flight):
                continue
            if obstacle := self._lasting_obstacle(flight):
                self._fail(flight, obstacle, retryable=True)
            elif time.monotonic() > flight.deadline:
                seconds = self._config.recovery_timeout
                self._fail(flight, f"No replica could take the request within {seconds:g} s.", retryable=True)
            elif flight.suspect_since is not None and self._able(flight, self._role):
                self._suspects_wait = True

    def _able(self, flight: Flight, role: Role) -> list[Member]:
        """Those with its adapter, and with the weights that it began with, or else the current ones."""

        def suits(status: Status) -> bool:
            if flight.job.adapter and flight.job.adapter not in status.adapters:
                return False
            if flight.output:
                return status.weights_version == flight.weights_version
            return status.weights_version >= self._fleet.orders.weights_version

        return [member for member in self._fleet.ready(role) if suits(member.status)]

    def _lasting_obstacle(self, flight: Flight) -> str | None:
        orders, adapter = self._fleet.orders, flight.job.adapter
        outdated = flight.output and flight.weights_version < orders.weights_version
        if not (outdated or adapter) or self._able(flight, self._role):
            return None
        if outdated:
            return "The request's replica was lost, and the weights that it began with have been replaced."
        if adapter not in orders.standing:
            return "The request's adapter has been unloaded."
        outcomes = [member.record.outcomes.get(adapter) for member in self._fleet.ready(self._role)]
        if outcomes and all(outcome and outcome.error for outcome in outcomes):
            return "No replica could load the request's adapter. /cluster says why."
        return None

    def _place(self, flight: Flight, ticket: KVTicket | None = None) -> bool:
        job, router = flight.job, self._router
        replicas = self._able(flight, self._role)
        if (since := flight.suspect_since) is not None:
            # One that hasn't spoken since may have gone in the same event, and its end would be blamed.
            replicas = [
                member for member in replicas if member not in self._trials and member.last_status > since
            ]
        if not replicas or (self._suspects_wait and since is None and ticket is None):
            return False
        del self._waiting[job.id]
        length = len(job.prompt) + len(flight.output)
        replica = router.choose(replicas, length, flight.keys)
        if (
            flight.may_use_prefill_pool
            and self._role == Role.DECODE
            and (router.uncached_tokens(replica, length, flight.keys) > self._config.prefill_threshold)
        ):
            flight.may_use_prefill_pool = False
            if prefillers := self._able(flight, Role.PREFILL):
                flight.prefiller = router.choose(prefillers, length, flight.keys)
                self._assign(flight, flight.prefiller, Prefill(job.request), length)
                return True
            self._metrics.count("prefills_skipped")
        flight.replica, flight.may_use_prefill_pool = replica, False
        if since is not None:
            self._trials[replica] = flight
        flight.weights_version = replica.status.weights_version
        submit = Submit(job.request, tuple(flight.output), ticket, flight.weights_version)
        self._assign(flight, replica, submit, 0 if ticket else length)
        return True

    def _assign(self, flight: Flight, member: Member, message: Any, tokens: int) -> None:
        member.backlog[flight.job.id] = max(self._router.uncached_tokens(member, tokens, flight.keys), 0)
        if self._config.enable_prefix_caching:
            member.prefixes.add(flight.keys)
        member.link.send(message)

    def _receive(self, member: Member, message: Any) -> None:
        if isinstance(message, Outputs):
            return self._deliver(member, message.outputs)
        if isinstance(message, Status):
            return self._metrics.absorb(member.status, message)
        flight = self.flights.get(message.request_id)
        if flight is None or member not in (flight.replica, flight.prefiller):
            return None
        match message:
            case Prefilled(request_id, ticket):
                member.backlog[request_id] = 0
                self._wait(flight)
                if ticket is None or not self._place(flight, ticket):
                    self._give_up_on_prefill(flight)
            case Wanted() if flight.prefiller:
                flight.prefiller.link.send(message)
            case Received(_, whole):
                self._release_lease(flight, received=whole)
            case Declined() if member is flight.replica:
                self._leave_replica(flight)
                self._wait(flight)
            case LeaseEnded() | Declined():
                self._give_up_on_prefill(flight)
        return None

    def _deliver(self, member: Member, outputs: Any) -> None:
        had_trial = member in self._trials
        for output in outputs.outputs:
            if (flight := self.flights.get(output.request_id)) is None:
                continue
            flight.output += output.new_token_ids
            member.backlog[output.request_id] = 0
            if flight.suspect_since is not None:
                flight.suspect_since = None
                self._trials.pop(member, None)
            if output.finished:
                self._end(flight)
        self.sink.deliver(member.engine_index, outputs)
        if had_trial and member not in self._trials:
            self._place_waiting()

    def _give_up_on_prefill(self, flight: Flight) -> None:
        """The decode replica computes the prompt itself."""
        self._release_lease(flight, received=False)
        if flight.replica:
            flight.replica.link.send(Abandon(flight.job.id))
        else:
            self._metrics.count("prefills_skipped")
            self._wait(flight)

    def _release_lease(self, flight: Flight, received: bool) -> None:
        if prefiller := flight.prefiller:
            prefiller.link.send(Received(flight.job.id, whole=True) if received else Abort([flight.job.id]))
            del prefiller.backlog[flight.job.id]
            flight.prefiller = None

    def _migrate_from(self, member: Member, crashed: bool) -> None:
        on_trial = self._trials.pop(member, None)
        now = time.monotonic()
        # In order of arrival, which is the dictionary's.
        for flight in [flight for flight in self.flights.values() if flight.job.id in member.backlog]:
            if flight is on_trial and crashed:
                self._fail(flight, "This request has brought down replicas twice.", retryable=False)
                continue
            if flight.prefiller is member:
                self._give_up_on_prefill(flight)
            else:
                self._leave_replica(flight)
                self._metrics.count("requests_migrated")
                self._wait(flight)
            if crashed and flight.replica is None:
                flight.suspect_since = now
        self.sink.retire(member.engine_index)
        self._place_waiting()

    def _fail(self, flight: Flight, message: str, retryable: bool) -> None:
        self._end(flight)
        self.sink.fail(flight.job.id, message, retryable)

    def _end(self, flight: Flight) -> None:
        if flight.replica and self._config.enable_prefix_caching and len(flight.output) > 1:
            flight.replica.prefixes.add(self._keys(flight))  # The conversation's next turn begins with this.
        self._leave_replica(flight)
        del self.flights[flight.job.id]
        self._waiting.pop(flight.job.id, None)

    def _leave_replica(self, flight: Flight) -> None:
        self._release_lease(flight, received=False)
        if replica := flight.replica:
            del replica.backlog[flight.job.id]
            if self._trials.get(replica) is flight:
                del self._trials[replica]
            flight.replica = None

    def _keys(self, flight: Flight) -> list[int]:
        return prefix_keys(
            [*flight.job.prompt, *flight.output], flight.job.prefix_salt, self._router.page_size
        )
