"""Sees each request through to its end, whatever happens to the replicas on the way.

It remembers every request's tokens, so that another replica can go on from where one stopped.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

from podline.cluster.config.revision import Revision
from podline.cluster.routing.changeover import Changeover
from podline.cluster.routing.gate import Gate
from podline.cluster.routing.limits import Limits
from podline.cluster.routing.pause import Pause
from podline.cluster.routing.placer import Placer
from podline.cluster.routing.replica_set import ReplicaHandle, ReplicaSet
from podline.cluster.routing.request import ENDED, QUEUED, RECEIVING, RequestState, SequenceGroup
from podline.cluster.routing.shares import Shares
from podline.cluster.routing.trials import CRASHES_BEFORE_TRIAL, Trials
from podline.cluster.state.catalog import Listing
from podline.cluster.state.history import History
from podline.cluster.state.records import Totals
from podline.workers.protocol.replica_messages import (
    Abandon,
    Abort,
    CacheNews,
    CacheReset,
    Declined,
    Failed,
    Job,
    LeaseEnded,
    Leaving,
    Lent,
    Loss,
    Made,
    Phase,
    Prefilled,
    Received,
    RequestNews,
    RequestsPaused,
    SeatGranted,
    Sink,
    Status,
    ToIngress,
    Uncached,
    Wanted,
)
from podline.workers.protocol.work import COUNT, LOGPROB_COLUMNS, NUMBER, TOKENS, Figures, Outputs, Remark

POISONOUS = "This request was on three replicas that crashed, and on the last it was the only suspect."


class Dispatcher:
    """Its methods are the events. `tick` has to be called a few times a second."""

    def __init__(self, replicas: ReplicaSet, sink: Sink, limits: Limits | None = None) -> None:
        """`sink` is that of the first revision. All models of an ingress have the same `limits`."""
        self._replicas = replicas
        self._sinks = {replicas.revisions.lead.number: sink}
        self._arrivals = itertools.count()
        self.counters: Counter[str] = Counter()
        self.totals = Totals()
        self.requests: dict[str, RequestState] = {}
        self._numbered: dict[int, RequestState] = {}
        self.groups: dict[str, SequenceGroup] = {}
        self.adapters_in_use: Counter[int] = Counter()  # by how many requests
        self.trials = Trials()
        self.gate = Gate(replicas, limits or Limits())
        self.shares = Shares(self.gate.limits)
        self.batch_shares = Shares(Limits())  # A tenant's batches cost it nothing of its limit or its share.
        self.placer = Placer(replicas, self.trials, self.shares, self.batch_shares, self.counters)
        self.pause = Pause(self.gate, self.placer, self.requests)
        self.changeover = Changeover(replicas, self.gate, self.placer, self.requests)

    def follow_listing(self, listing: Listing, fronts: Mapping[Revision, Sink], now: float) -> None:
        """A revision's requests are answered through its own front end, whichever replica runs them."""
        self._sinks = {revision.number: sink for revision, sink in fronts.items()}
        earlier = {replica: replica.revision for replica in self._replicas.connected.values()}
        self._replicas.follow_listing(listing, {revision.number: revision for revision in fronts})
        for replica, revision in earlier.items():
            if replica.revision is not revision and (sink := fronts.get(revision)):
                sink.retire(replica.engine_index)  # or both front ends would count its requests
        self.placer.follow_lead()
        self.placer.fill(now)

    def submit(self, job: Job, now: float) -> None:
        assert job.revision in self._sinks
        if (group := self.groups.get(job.group)) is None:
            group = self.groups[job.group] = SequenceGroup()
        account = (self.batch_shares if job.is_batch else self.shares).open_request(job.tenant)
        request = RequestState(job, group, account, next(self._arrivals), now)
        if job.earlier_output:
            request.output, request.is_counted = list(job.earlier_output), True
            self.gate.note_answer(job.call)
        self.requests[job.id] = group.members[job.id] = self._numbered[request.number] = request
        if job.adapter:
            self.adapters_in_use[job.adapter] += 1
        self.placer.enqueue(request, now)
        self.placer.fill(now)

    def abort(self, request_ids: list[str], now: float) -> list[str]:
        ended = []
        for request in filter(None, map(self.requests.get, request_ids)):
            ended.append(request.job.id)
            if request.status is not QUEUED and not (request.is_counted or request.job.repeats_prompt):
                request.account.bucket.spent += request.job.prompt_length  # or such work would be free
            self._end(request, still_runs=True)
        self.placer.fill(now)
        return ended

    def follow_history(self, history: History) -> None:
        """Gives each replica the `engine` label that it has at every other ingress."""
        if history.serial > self._replicas.history.serial:
            self._replicas.history = history
        for index, replica_id in enumerate(self._replicas.history.engines):
            if (replica := self._replicas.connected.get(replica_id)) and replica.engine_index != index:
                self._retire(replica)
                replica.engine_index = index

    def fail_all(self, message: str) -> None:
        for request in list(self.requests.values()):
            self._fail(request, message, retryable=True)

    def tick(self, now: float) -> None:
        for replica in self._replicas.find_silent(now):
            # A culprit whose crash went uncounted would later strike beside a bystander that is on trial.
            loss = Loss.CRASH if self._replicas.has_crashed(replica) else Loss.SILENCE
            self.lose(replica, loss, f"was silent for {self._replicas.timeout:g} s", now)
        self.trials.review()
        self.changeover.tick()
        self.shares.advance()
        self.batch_shares.advance()
        self.placer.fill(now)
        for request, obstacle in self.placer.find_hopeless(now):
            self._fail(request, obstacle, retryable=True)
        self.placer.report_demand(now)

    def receive(self, replica: ReplicaHandle, message: ToIngress, now: float) -> None:
        if replica.is_lost:
            return  # Its requests have moved, and may have made these tokens again.
        replica.last_heard = now
        if isinstance(message, Outputs):
            self._deliver(replica, message, now)
        elif isinstance(message, Figures):
            if sink := self._sinks.get(replica.revision.number):
                sink.record(replica.engine_index, message)
        elif isinstance(message, Status):
            self._replicas.hear(replica, message, now)
        elif isinstance(message, CacheNews):
            replica.prefixes.hear(message)
        elif isinstance(message, Leaving):
            self._move_from(replica, message, now)
        elif isinstance(message, RequestsPaused):
            self.pause.hear_from(replica, now)
        elif isinstance(message, CacheReset):
            replica.cache_resets[message.id] = message.success
        elif isinstance(message, SeatGranted):
            self.placer.seat(replica, now)
        else:
            self._hear_news(replica, message, now)
        self.placer.fill(now)

    def lose(self, replica: ReplicaHandle, loss: Loss, reason: str, now: float) -> None:
        """Ends its link, and moves its requests."""
        if replica.is_lost:
            return
        self._replicas.disconnect(replica, loss, reason, now)
        culprit = self.trials.lose(replica, loss.is_suspicious)
        for request in list(culprit.members.values()) if culprit else ():
            self.counters["requests_poisonous"] += 1
            self._fail(request, POISONOUS, retryable=False)
        for request_id in list(replica.loans):
            self.requests[request_id].give_up_on_loan()
        requests = [self.requests[request_id] for request_id in replica.backlog]
        if loss.is_suspicious:
            self._count_crash(replica, requests, is_explained=bool(culprit or replica.status.seat_claims))
        for request in requests:
            if request.prefiller is replica:
                self._give_up_on_prefill(request, now)
            else:
                self._note_migration(request, replica, reason)
                self._send_back(request, now)
        self._retire(replica)
        self.placer.fill(now)

    def _retire(self, replica: ReplicaHandle) -> None:
        if sink := self._sinks.get(replica.revision.number):
            sink.retire(replica.engine_index)

    def _move_from(self, replica: ReplicaHandle, leaving: Leaving, now: float) -> None:
        """All leave before any is placed, so that the choices of a prompt stay together."""
        self._replicas.note_leaving(replica)
        requests = [self.requests[request_id] for request_id in replica.backlog]
        for request in requests:
            self.placer.take_back(request)
        for request in requests:
            self._note_migration(request, replica, "is leaving")
            if ticket := leaving.tickets.get(request.job.id):
                self.placer.enqueue_with_pages(request, replica, ticket, now)
            else:
                self.placer.enqueue_again(request, now)

    def _note_migration(self, request: RequestState, replica: ReplicaHandle, reason: str) -> None:
        self.counters["requests_migrated"] += 1
        request.note(Phase.MIGRATION, replica, reason)

    def _count_crash(self, replica: ReplicaHandle, requests: list[RequestState], is_explained: bool) -> None:
        """A crash is explained if a suspect was on trial there, for this ingress or for another."""
        running = (request for request in requests if request.runs_on(replica))
        for group in dict.fromkeys(request.group for request in running):
            group.crashes += 1
            # Before its first crash a request may have run for long, and one trial would last as long.
            if group.crashes == CRASHES_BEFORE_TRIAL or (group.crashes > 1 and not is_explained):
                made = (each.tokens_made_here for each in group.members.values() if each.replica is replica)
                group.tokens_to_crash = max(group.tokens_to_crash, *made, 0)

    def _deliver(self, replica: ReplicaHandle, outputs: Outputs, now: float) -> None:
        rows, remarks = defaultdict[int, list[Made]](list), outputs.remarks
        for row, line in enumerate(outputs.table.tolist()):
            request, remark = self._numbered.get(line[NUMBER]), remarks.get(line[NUMBER])
            tokens = line[TOKENS : TOKENS + line[COUNT]]
            if request is None or not (tokens or remark):
                continue
            rows[request.job.revision].append(Made(request.job, row, tokens, line[LOGPROB_COLUMNS], remark))
            self._count(request, len(tokens), now)
            if not request.is_counted:
                _count_prompt(request, remark)
            request.output += tokens
            if replica.backlog.tokens:
                replica.backlog.note_computed(request.job.id)
            if remark and remark.finish:
                self._end(request, still_runs=False)
            elif (trace := request.job.trace) and trace.phase != Phase.DECODE:
                request.note(Phase.DECODE, replica)
        for revision, made in rows.items():
            self._sinks[revision].deliver(replica.engine_index, outputs, made)

    def _count(self, request: RequestState, tokens: int, now: float) -> None:
        totals, waited, request.last_output = self.totals, now - request.last_output, now
        totals.output_tokens += tokens
        request.account.usage.output_tokens += tokens
        request.account.bucket.spent += tokens
        if not request.output:
            totals.prompt_tokens += request.job.prompt_length
            self.gate.note_answer(request.job.call)
        if request.needs.batch:  # Nobody is waiting for it.
            return
        if request.output:
            totals.later_tokens += tokens
            totals.later_token_seconds += waited
        else:
            totals.first_outputs += 1
            totals.first_output_seconds += waited

    def _hear_news(self, replica: ReplicaHandle, message: RequestNews, now: float) -> None:
        if (request := self.requests.get(message.request_id)) is None:
            return
        if replica is request.lender:
            self._hear_from_lender(request, message)
        elif replica in (request.replica, request.prefiller):
            self._hear_from_own(request, replica, message, now)

    def _hear_from_lender(self, request: RequestState, message: RequestNews) -> None:
        borrower = request.prefiller or request.replica
        if isinstance(message, Lent) and borrower:
            borrower.send(message)
            if message.ticket is None:
                request.close_loan(received=True)
        elif isinstance(message, LeaseEnded):
            request.give_up_on_loan()

    def _hear_from_own(
        self, request: RequestState, replica: ReplicaHandle, message: RequestNews, now: float
    ) -> None:
        from_prefiller = request.status is RECEIVING and replica is request.replica
        if isinstance(message, Received) and (trace := request.job.trace) and trace.phase == Phase.TRANSFER:
            request.note(Phase.DECODE if message.whole else Phase.PREFILL, replica)
        match message:
            case Failed(_, error, is_invalid):
                self._end(request, still_runs=False, error=error)
                if is_invalid:
                    self._sinks[request.job.revision].refuse(request.job.id, error)
                else:
                    self._sinks[request.job.revision].fail(request.job.id, error, retryable=False)
            case Prefilled(request_id, ticket):
                replica.backlog.note_computed(request_id)
                if ticket is None or not self.placer.hand_over(request, ticket):
                    self._give_up_on_prefill(request, now)
            case Wanted() if sender := request.prefiller if from_prefiller else request.lender:
                sender.send(message)
            case Received(_, whole) if from_prefiller:
                self.placer.leave_prefiller(request, received=whole)
            case Received(_, whole):
                request.close_loan(received=whole)
            case Uncached():
                self.placer.take_back(request)
                self.placer.enqueue_for_prefill(request, now)
            case Declined() if replica is request.replica:
                self._send_back(request, now)
            case LeaseEnded() | Declined() if replica is request.prefiller:
                self._give_up_on_prefill(request, now)

    def _give_up_on_prefill(self, request: RequestState, now: float) -> None:
        """The decode replica computes the prompt itself."""
        self.placer.leave_prefiller(request, received=False)
        if request.replica:
            request.replica.send(Abandon(request.job.id))
        elif self.placer.paused_since is not None:
            self.placer.enqueue(request, now)
        else:
            self.counters["prefills_skipped"] += 1
            self.placer.enqueue_again(request, now)

    def _send_back(self, request: RequestState, now: float) -> None:
        self.placer.take_back(request)
        self.placer.enqueue_again(request, now)

    def _fail(self, request: RequestState, message: str, retryable: bool) -> None:
        self._end(request, still_runs=True, error=message)
        self._sinks[request.job.revision].fail(request.job.id, message, retryable)

    def _end(self, request: RequestState, still_runs: bool, error: str = "") -> None:
        job = request.job
        if job.trace:
            job.trace.end(error)
        if still_runs and request.replica:
            request.replica.send(Abort([job.id]))
        self.placer.take_back(request)
        request.become(ENDED)
        self.totals.requests += job.place == 0
        self.totals.sequences += 1
        request.account.requests -= 1
        del self.requests[job.id], self._numbered[request.number], request.group.members[job.id]
        if not request.group.members:
            del self.groups[job.group]
        if job.adapter:
            self.adapters_in_use -= Counter([job.adapter])


def _count_prompt(request: RequestState, remark: Remark | None) -> None:
    """Once, when the model has read it, however often it is computed again. The counts are the API's."""
    job, usage, request.is_counted = request.job, request.account.usage, True
    usage.requests += job.place == 0
    if not job.repeats_prompt:
        usage.input_tokens += job.prompt_length
        usage.cached_tokens += remark.start.cached_tokens if remark and remark.start else 0
        request.account.bucket.spent += job.prompt_length
