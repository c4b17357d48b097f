"""Sees each request through to its end, whatever happens to the replicas on the way.

It remembers every request's tokens, so that another replica can go on from where one stopped.
"""

from collections import Counter
from dataclasses import dataclass, field

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.routing.replica_set import ReplicaHandle, ReplicaSet
from podline.cluster.routing.router import Router, prefix_keys
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_transfer import KVTicket
from podline.workers.protocol.replica_messages import (
    Abandon,
    Abort,
    Declined,
    EngineOutputs,
    Job,
    LeaseEnded,
    Outputs,
    Prefill,
    Prefilled,
    Received,
    RequestNews,
    Sink,
    Status,
    Submit,
    ToIngress,
    ToReplica,
    Uncached,
    Wanted,
)


@dataclass(eq=False)
class RequestState:
    job: Job
    output: list[int] = field(default_factory=list)
    replica: ReplicaHandle | None = None  # where it generates
    prefiller: ReplicaHandle | None = None  # where its prompt runs, or its pages wait
    keys: list[int] = field(default_factory=list)
    weights_version: int = 0  # that its output comes from
    may_use_prefill_pool: bool = True
    known_uncached: bool = False  # whatever we guess that a decode replica has
    deadline: float = 0.0  # while it waits for a replica
    # A request that was in a crash is a suspect until it next yields a token. Suspects go to a replica
    # one at a time, so that a second crash has only one request to blame.
    suspect_since: float | None = None


class Dispatcher:
    def __init__(self, config: ServeConfig, pools: Pools, replicas: ReplicaSet, sink: Sink) -> None:
        self._config = config
        self._role = pools.generating.role
        self._replicas = replicas
        self._sink = sink
        self.counters: Counter[str] = Counter()
        self._router = Router(pools.generating.limits.page_size, by_prefix=config.routing == "prefix")
        self.requests: dict[str, RequestState] = {}
        self.adapters_in_use: Counter[int] = Counter()  # by how many requests
        self._waiting: dict[str, RequestState] = {}
        self._trials: dict[ReplicaHandle, RequestState] = {}
        self._suspects_wait = False

    def submit(self, job: Job, now: float) -> None:
        request = self.requests[job.id] = RequestState(job, may_use_prefill_pool=not job.scores_prompt)
        if job.adapter:
            self.adapters_in_use[job.adapter] += 1
        self._wait(request, now)
        self._place(request)

    def abort(self, request_ids: list[str]) -> None:
        for request in filter(None, map(self.requests.get, request_ids)):
            if request.replica:
                request.replica.send(Abort([request.job.id]))
            self._end(request)

    def fail_all(self, message: str) -> None:
        for request_id in list(self.requests):
            self.abort([request_id])
            self._sink.fail(request_id, message, retryable=True)

    def _wait(self, request: RequestState, now: float) -> None:
        request.keys = self._keys(request)
        self._waiting[request.job.id] = request
        request.deadline = now + self._config.recovery_timeout

    def place_waiting(self, now: float) -> None:
        """Suspects go first and hold the others back, or each would wait out a queue of later requests."""
        self._suspects_wait = False
        for request in sorted(self._waiting.values(), key=lambda request: request.suspect_since is None):
            if self._place(request):
                continue
            if obstacle := self._lasting_obstacle(request):
                self._fail(request, obstacle, retryable=True)
            elif now > request.deadline:
                seconds = self._config.recovery_timeout
                self._fail(
                    request, f"No replica could take the request within {seconds:g} s.", retryable=True
                )
            elif request.suspect_since is not None and self._able(request, self._role):
                self._suspects_wait = True

    def _able(self, request: RequestState, role: Role) -> list[ReplicaHandle]:
        """Those with its adapter, and with the weights that it began with, or else the current ones."""

        def suits(status: Status) -> bool:
            if request.job.adapter and request.job.adapter not in status.adapters:
                return False
            if request.output:
                return status.weights_version == request.weights_version
            return status.weights_version >= self._replicas.desired.weights_version

        return [replica for replica in self._replicas.ready(role) if suits(replica.status)]

    def _lasting_obstacle(self, request: RequestState) -> str | None:
        desired, adapter = self._replicas.desired, request.job.adapter
        outdated = request.output and request.weights_version < desired.weights_version
        if not (outdated or adapter) or self._able(request, self._role):
            return None
        if outdated:
            return "The request's replica was lost, and the weights that it began with have been replaced."
        if adapter not in desired.standing:
            return "The request's adapter has been unloaded."
        outcomes = [replica.record.outcomes.get(adapter) for replica in self._replicas.ready(self._role)]
        if outcomes and all(outcome and outcome.error for outcome in outcomes):
            return "No replica could load the request's adapter. /cluster says why."
        return None

    def _place(self, request: RequestState, ticket: KVTicket | None = None) -> bool:
        job, router = request.job, self._router
        replicas = self._able(request, self._role)
        if (since := request.suspect_since) is not None:
            # One that hasn't spoken since may have gone in the same event, and its end would be blamed.
            replicas = [
                replica for replica in replicas if replica not in self._trials and replica.last_status > since
            ]
        if not replicas or (self._suspects_wait and since is None and ticket is None):
            return False
        del self._waiting[job.id]
        length = len(job.prompt) + len(request.output)
        replica = router.choose(replicas, length, request.keys)
        most_uncached, threshold = None, self._config.prefill_threshold
        if request.may_use_prefill_pool and self._role == Role.DECODE and length > threshold:
            if (
                not request.known_uncached
                and router.uncached_tokens(replica, length, request.keys) <= threshold
            ):
                most_uncached = threshold  # That was a guess, which the replica checks.
            elif prefillers := self._able(request, Role.PREFILL):
                request.may_use_prefill_pool = False
                request.prefiller = router.choose(prefillers, length, request.keys)
                self._assign(request, request.prefiller, Prefill(job.id, job.request), length)
                return True
            else:
                self.counters["prefills_skipped"] += 1
        request.replica, request.may_use_prefill_pool = replica, False
        if since is not None:
            self._trials[replica] = request
        request.weights_version = replica.status.weights_version
        output = tuple(request.output)
        submit = Submit(job.id, job.request, output, ticket, request.weights_version, most_uncached)
        self._assign(request, replica, submit, 0 if ticket else length)
        return True

    def _assign(self, request: RequestState, replica: ReplicaHandle, message: ToReplica, tokens: int) -> None:
        replica.backlog[request.job.id] = max(self._router.uncached_tokens(replica, tokens, request.keys), 0)
        if self._config.enable_prefix_caching:
            replica.prefixes.add(request.keys)
        replica.send(message)

    def receive(self, replica: ReplicaHandle, message: ToIngress, now: float) -> None:
        if isinstance(message, Outputs):
            self._deliver(replica, self._sink.unpack(message.packed), now)
        elif isinstance(message, Status):
            self._replicas.hear(replica, message, now)
            self.place_waiting(now)
        else:
            self._hear_news(replica, message, now)

    def _hear_news(self, replica: ReplicaHandle, message: RequestNews, now: float) -> None:
        request = self.requests.get(message.request_id)
        if request is None or replica not in (request.replica, request.prefiller):
            return
        match message:
            case Prefilled(request_id, ticket):
                replica.backlog[request_id] = 0
                self._wait(request, now)
                if ticket is None or not self._place(request, ticket):
                    self._give_up_on_prefill(request, now)
            case Wanted() if request.prefiller:
                request.prefiller.send(message)
            case Received(_, whole):
                self._release_lease(request, received=whole)
            case Uncached():
                self._leave_replica(request)
                request.may_use_prefill_pool = request.known_uncached = True
                self._wait(request, now)
                self._place(request)
            case Declined() if replica is request.replica:
                self._leave_replica(request)
                self._wait(request, now)
            case LeaseEnded() | Declined():
                self._give_up_on_prefill(request, now)

    def _deliver(self, replica: ReplicaHandle, outputs: EngineOutputs, now: float) -> None:
        had_trial = replica in self._trials
        for output in outputs.outputs:
            if (request := self.requests.get(output.request_id)) is None:
                continue
            request.output += output.new_token_ids
            if replica.backlog.tokens:
                replica.backlog[output.request_id] = 0
            if request.suspect_since is not None:
                request.suspect_since = None
                self._trials.pop(replica, None)
            if output.finished:
                self._end(request)
        self._sink.deliver(replica.engine_index, outputs)
        if had_trial and replica not in self._trials:
            self.place_waiting(now)

    def _give_up_on_prefill(self, request: RequestState, now: float) -> None:
        """The decode replica computes the prompt itself."""
        self._release_lease(request, received=False)
        if request.replica:
            request.replica.send(Abandon(request.job.id))
        else:
            self.counters["prefills_skipped"] += 1
            self._wait(request, now)

    def _release_lease(self, request: RequestState, received: bool) -> None:
        if prefiller := request.prefiller:
            prefiller.send(Received(request.job.id, whole=True) if received else Abort([request.job.id]))
            del prefiller.backlog[request.job.id]
            request.prefiller = None

    def lose(self, replica: ReplicaHandle, reason: str, crashed: bool, now: float) -> None:
        """Moves its requests. A replica that was closed or fell silent has not crashed, and blames none."""
        self._replicas.disconnect(replica, reason)
        on_trial = self._trials.pop(replica, None)
        # In order of arrival, which is the dictionary's.
        for request in [request for request in self.requests.values() if request.job.id in replica.backlog]:
            if request is on_trial and crashed:
                self._fail(request, "This request has brought down replicas twice.", retryable=False)
                continue
            if request.prefiller is replica:
                self._give_up_on_prefill(request, now)
            else:
                self._leave_replica(request)
                self.counters["requests_migrated"] += 1
                self._wait(request, now)
            if crashed and request.replica is None:
                request.suspect_since = now
        self._sink.retire(replica.engine_index)
        self.place_waiting(now)

    def _fail(self, request: RequestState, message: str, retryable: bool) -> None:
        self._end(request)
        self._sink.fail(request.job.id, message, retryable)

    def _end(self, request: RequestState) -> None:
        if request.replica and self._config.enable_prefix_caching and len(request.output) > 1:
            # The conversation's next turn begins with this.
            request.replica.prefixes.add(self._keys(request))
        self._leave_replica(request)
        del self.requests[request.job.id]
        if request.job.adapter:
            self.adapters_in_use -= Counter([request.job.adapter])
        self._waiting.pop(request.job.id, None)

    def _leave_replica(self, request: RequestState) -> None:
        self._release_lease(request, received=False)
        if replica := request.replica:
            del replica.backlog[request.job.id]
            if self._trials.get(replica) is request:
                del self._trials[replica]
            request.replica = None

    def _keys(self, request: RequestState) -> list[int]:
        return prefix_keys(
            [*request.job.prompt, *request.output], request.job.prefix_salt, self._router.page_size
        )
