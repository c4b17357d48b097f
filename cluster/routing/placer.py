"""Sends queued requests to replicas as these have room.

A replica is given little more than it can run. So one that joins takes its share of the queue at once, and
one that is lost strands little. A request is sent beyond that only if the replica would run it at once,
ahead of those that it has.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from podline.cluster.config.revision import Revision
from podline.cluster.routing.replica_set import GENERATING, ReplicaHandle, ReplicaSet
from podline.cluster.routing.request import (
    PREFILLING,
    QUEUED,
    RECEIVING,
    RUNNING,
    UNPLACED,
    Needs,
    RequestState,
)
from podline.cluster.routing.router import Router
from podline.cluster.routing.shares import INPUT_COST, Shares
from podline.cluster.routing.trials import CRASHES_BEFORE_TRIAL, Trials
from podline.cluster.routing.waiting import Lane, WaitingRequests, best_for, is_oldests_turn, seniority
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_transfer import KVTicket
from podline.workers.protocol.replica_messages import Demand, Lend, Phase, Prefill, Submit

# Slices are preempted in groups. A trial waits for that to be over, or it would be blamed for it.
_SETTLING_SECONDS = 1
LONGEST_PAUSE = 24 * 3600  # After it, paused requests are failed like those that no replica can take.
_BULK_STEPS = 4  # for each stage and rank, which is enough to keep them all busy


def _is_due_for_trial(lane: Lane, now: float) -> bool:
    return lane.needs.trial and now > lane.requests[-1].waiting_since + _SETTLING_SECONDS


def _most_bulk_tokens(replica: ReplicaHandle) -> int:
    """A replica goes by each prompt's own length, so a lone one would wait there for all of a large call
    whose prompts are no longer. Those therefore enter it only a few steps' worth at a time.
    """
    spec = replica.spec
    return _BULK_STEPS * spec.limits.step_tokens * len(spec.stages) * spec.last.dp


class Placer:
    def __init__(
        self,
        replicas: ReplicaSet,
        trials: Trials,
        shares: Shares,
        batch_shares: Shares,
        counters: Counter[str],
    ) -> None:
        self._replicas, self._revisions = replicas, replicas.revisions
        self._trials, self._shares, self._batch_shares = trials, shares, batch_shares
        self._counters = counters
        self._router = Router(0)
        self.follow_lead()
        self.waiting = WaitingRequests()
        self.paused_since: float | None = None  # No replica suits any request then.
        self.pins: dict[int, int] = {}  # versions of the weights, by call. See changeover.py.
        self.note_wait: Callable[[float], None] = lambda seconds: None

    def follow_lead(self) -> None:
        lead, router = self._revisions.lead, self._router
        router.page_size, router.by_prefix = (
            lead.pools.generating.limits.page_size,
            lead.config.routing == "prefix",
        )

    def enqueue(self, request: RequestState, now: float) -> None:
        """For a request that is new, or starts afresh after a pause."""
        needs = self._needs(request, resumes=bool(request.group.crashes))
        has_two_pools = Role.PREFILL in self._revision_of(request).pools.specs
        is_long = has_two_pools and request.length > self._threshold_for(request)
        if is_long and not (needs.resumes or request.output or request.job.scores_prompt):
            decoders = self._suiting(needs, self._replicas.ready(GENERATING))
            is_cached = any(self._has_prefix(each, request) for each in decoders)
            needs = needs._replace(prefill=not is_cached, cached_prefix=is_cached)
        self._wait(request, needs, now)
        self._join_group(request, now)

    def enqueue_again(self, request: RequestState, now: float) -> None:
        """For a request that a replica has given up. The one that it goes to computes all that it lacks."""
        self._wait(request, self._needs(request, resumes=True), now)

    def enqueue_with_pages(
        self, request: RequestState, holder: ReplicaHandle, ticket: KVTicket, now: float
    ) -> None:
        """For a request whose replica is leaving. That isn't kept waiting if no other could take them."""
        request.open_loan(holder)
        request.ticket = ticket
        if not self._able(self._needs(request)):
            request.close_loan(received=False)
        self.enqueue_again(request, now)

    def enqueue_for_prefill(self, request: RequestState, now: float) -> None:
        """For a request whose decode replica lacks the prefix that it was thought to have."""
        needs = self._needs(request, resumes=bool(request.group.crashes))
        self._wait(request, needs._replace(prefill=not needs.resumes), now)

    def review_version(self, request: RequestState) -> None:
        """For a queued request whose call has been pinned or freed."""
        self.waiting.remove(request)
        request.needs = request.needs._replace(weights_version=self._needs(request).weights_version)
        self.waiting.add(request)
        self._replicas.has_changed = True

    def fill(self, now: float) -> None:
        """Places requests until none that is queued can go anywhere."""
        if not self.waiting.lanes or self.paused_since is not None:
            return
        for lane in list(self.waiting.lanes.values()):
            if _is_due_for_trial(lane, now):
                self._trials.seek_seats(lane.count, self._able(lane.needs))
        while self._replicas.with_room[GENERATING] and self._place_one(now, beyond_room=False):
            pass
        while self._replicas.has_changed:  # This looks at every replica, so it isn't done for every token.
            self._replicas.has_changed = self._place_one(now, beyond_room=True)

    def seat(self, replica: ReplicaHandle, now: float) -> None:
        """Fills a trial seat. The newest suspect goes first, since the others ran well until it came."""
        lanes = [
            lane
            for lane in self.waiting.lanes.values()
            if _is_due_for_trial(lane, now) and replica.is_ready and self._suiting(lane.needs, [replica])
        ]
        request = max((lane.requests[-1] for lane in lanes), key=seniority, default=None)
        if request and self._join_group(request, now):
            request = None
        self._trials.take_seat(replica, request.group if request else None)
        if request:
            self._submit(request, replica, now)
            self._bring_group(request, now)

    def hand_over(self, request: RequestState, ticket: KVTicket) -> bool:
        """Sends a request whose prompt is done to a decode replica, if one can take it."""
        self._end_reservation(request)
        needs = self._needs(request)
        group_is_on = request.group.replica
        replicas = self._suiting(needs, [group_is_on]) if group_is_on else self._able(needs)
        replicas = [each for each in replicas if self._is_own(request, each)]
        if needs.trial or not replicas:
            return False
        request.become(RECEIVING)
        self._send(request, self._router.choose(replicas, request.length, request.job.keys), ticket)
        return True

    def take_back(self, request: RequestState) -> None:
        """Takes a request out of the queue, or out of its replicas' books."""
        if request.status is QUEUED:
            self.waiting.remove(request)
            request.become(UNPLACED)
        self.leave_prefiller(request, received=False)
        request.close_loan(received=False)
        if replica := request.replica:
            request.replica = None
            request.become(UNPLACED)
            replica.backlog.remove(request.job.id)
            self._replicas.review(replica)
            if self._trials.group_on(replica) is request.group and request.group.replica is not replica:
                self._trials.free(replica)

    def leave_prefiller(self, request: RequestState, received: bool) -> None:
        if prefiller := request.prefiller:
            request.prefiller = None
            request.become(RUNNING if request.status is RECEIVING else UNPLACED)
            request.close_loan(received=False)
            request.end_lease(prefiller, received)
            prefiller.backlog.remove(request.job.id)
            self._replicas.review(prefiller)
            self._end_reservation(request)

    def find_hopeless(self, now: float) -> list[tuple[RequestState, str]]:
        """Queued requests that no replica will take, each with the reason."""
        hopeless, seconds = [], self._revisions.lead.config.recovery_timeout
        is_paused = self.paused_since is not None and now < self.paused_since + LONGEST_PAUSE
        for lane in self.waiting.lanes.values():
            if is_paused or self._able(lane.needs):
                lane.last_served = now
            elif obstacle := self._lasting_obstacle(lane.needs):
                hopeless += [(request, obstacle) for request in lane.requests]
            elif now > lane.last_served + seconds:
                late = f"No replica could take the request within {seconds:g} s."
                hopeless += [(each, late) for each in lane.requests if now > each.waiting_since + seconds]
        return hopeless

    def report_demand(self, now: float) -> None:
        """The autoscaler goes by the replicas' load, so those of a full pool are told what waits for it."""
        for role, with_room in self._replicas.with_room.items():
            lanes = [
                lane
                for lane in self.waiting.lanes.values()
                if not (with_room or lane.needs.trial or lane.needs.batch)
                and (role == GENERATING or lane.needs.prefill)
            ]
            count = len(self._replicas.ready(role)) or 1
            requests, tokens = sum(lane.count for lane in lanes), sum(lane.tokens for lane in lanes)
            self._replicas.tell(role, Demand(-(-requests // count), tokens // count), now)

    def _wait(self, request: RequestState, needs: Needs, now: float) -> None:
        request.become(QUEUED)
        request.needs, request.waiting_since = needs, now
        request.note(Phase.QUEUE if self.paused_since is None else Phase.PAUSE)
        self.waiting.add(request)
        self._replicas.has_changed = True

    def _place_one(self, now: float, beyond_room: bool) -> bool:
        for requests in self.waiting.in_order(takes_turns=not beyond_room):
            account = requests[0].account
            if self._place_from(requests, now, beyond_room):
                account.places += not beyond_room
                return True
        return False

    def _place_from(self, requests: Sequence[RequestState], now: float, beyond_room: bool) -> bool:
        request, needs, prefillers = requests[0], requests[0].needs, []
        if needs.prefill:
            prefillers = self._open_to(request, Role.PREFILL, beyond_room)
            if not prefillers and self._suiting(needs, self._replicas.ready(Role.PREFILL)):
                return False
        replicas = self._open_to(request, GENERATING, beyond_room)
        if needs.resumes:
            # One that hasn't spoken since may have gone in the same event, and its end would be blamed.
            replicas = [replica for replica in replicas if replica.last_status > request.waiting_since]
        if not replicas:
            return False
        if len(replicas) == 1 and self._router.by_prefix and not (needs.resumes or beyond_room):
            request = best_for(replicas[0].prefixes, requests, self._router.page_size)
        if self._join_group(request, now):
            return True
        replica = self._router.choose(replicas, request.length, request.job.keys)
        if self._needs(request).trial:  # Another of its group has been in a crash since it came.
            self.take_back(request)
            self.enqueue_again(request, now)
        elif prefillers and self._is_own(request, replica):
            prefiller = self._router.choose(prefillers, request.length, request.job.keys)
            self._prefill(request, prefiller, replica, now)
        elif needs.cached_prefix and not self._has_prefix(replica, request):
            self.take_back(request)
            self.enqueue_for_prefill(request, request.waiting_since)
        else:
            self._submit(request, replica, now)
        self._bring_group(request, now)
        return True

    def _open_to(self, request: RequestState, role: Role, beyond_room: bool) -> list[ReplicaHandle]:
        """The replicas of a pool that have room for the request, or that would run it at once."""
        needs, job, length = request.needs, request.job, request.length
        replicas = self._suiting(needs, self._replicas.with_room[role])
        if beyond_room and not (replicas or needs.batch):
            ready = self._suiting(needs, self._replicas.ready(role))
            is_owed = self._shares.is_owed(request.account)
            replicas = [each for each in ready if each.would_run_at_once(job, length, needs.prefill, is_owed)]
        if needs.bulk and (beyond_room or not is_oldests_turn(request.account)):
            return [
                each
                for each in replicas
                if each.backlog.tokens_beside(length) < _most_bulk_tokens(each)
                or each.backlog.less_urgent_than(job)
            ]
        return replicas

    def _bring_group(self, request: RequestState, now: float) -> None:
        for member in request.group.members.values():
            if member.status is QUEUED:
                self._join_group(member, now)

    def _join_group(self, request: RequestState, now: float) -> bool:
        """Sends a queued request to where its group is. A group is small, so that needs no room."""
        group, needs = request.group, request.needs
        if len(group.members) == 1:
            return False
        prefiller = group.prefiller if needs.prefill and not group.crashes else None
        if prefiller and self._suiting(needs, [prefiller]):
            self._prefill(request, prefiller, None, now)
        elif (replica := group.replica) and self._suiting(needs, [replica]):
            self._submit(request, replica, now)
        return request.status is not QUEUED

    def _prefill(
        self, request: RequestState, prefiller: ReplicaHandle, decoder: ReplicaHandle | None, now: float
    ) -> None:
        """Room is reserved on a decode replica too. Without it, the pages would only wait, and expire."""
        self._stop_waiting(request, now)
        request.become(PREFILLING)
        request.prefiller, request.reserved = prefiller, decoder
        if decoder:
            decoder.reserved += 1
            decoder.reserved_for_batches += request.job.is_batch
            self._replicas.review(decoder)
        self._book(request, prefiller, request.length)
        request.note(Phase.PREFILL, prefiller)
        borrows = self._borrow(request, prefiller)
        prefiller.send(Prefill(request.job.id, request.job.work(), borrows, request.is_owed))

    def _submit(self, request: RequestState, replica: ReplicaHandle, now: float) -> None:
        if request.needs.prefill and not request.group.replica and self._is_own(request, replica):
            self._counters["prefills_skipped"] += 1
        self._stop_waiting(request, now)
        request.become(RUNNING)
        if request.lender and not _can_pass_pages(request.lender, replica):
            request.close_loan(received=False)
        ticket, request.ticket = request.ticket, None
        # That the replica has its prefix is a guess, which the replica checks.
        most_uncached = self._threshold_for(request) if request.needs.cached_prefix else None
        self._send(request, replica, ticket, most_uncached)

    def _send(
        self,
        request: RequestState,
        replica: ReplicaHandle,
        ticket: KVTicket | None,
        most_uncached: int | None = None,
    ) -> None:
        job, output, version = request.job, tuple(request.output), replica.status.weights_version
        request.replica, request.weights_version, request.brought_tokens = replica, version, len(output)
        request.note(Phase.TRANSFER if ticket else Phase.PREFILL, replica)
        self._book(request, replica, 0 if ticket else request.length)
        borrows = ticket is None and most_uncached is None and self._borrow(request, replica)
        pages = ticket, version, most_uncached, borrows
        replica.send(Submit(job.id, job.work(), request.number, output, *pages, request.is_owed))

    def _borrow(self, request: RequestState, replica: ReplicaHandle) -> bool:
        """Asks a peer for the request's prefix, if that pays, and says whether it did."""
        job, version = request.job, replica.status.weights_version
        if job.scores_prompt or request.group.has_borrowed or not replica.spec.has_peers:
            return False
        peers = (
            peer
            for peer in self._replicas.ready(replica.kind)
            if peer.status.weights_version == version and _can_pass_pages(peer, replica)
        )
        if lender := self._router.choose_lender(replica, peers, job.keys):
            request.open_loan(lender)
            request.group.has_borrowed = True
            lender.send(Lend(job.id, job.work()))
        return lender is not None

    def _stop_waiting(self, request: RequestState, now: float) -> None:
        if request.job.is_batch:
            self._batch_shares.note_place(request.account)
        else:
            request.is_owed = self._shares.is_owed(request.account)
            self._shares.note_place(request.account)
            self.note_wait(now - request.waiting_since)
        self.waiting.remove(request)

    def _book(self, request: RequestState, replica: ReplicaHandle, tokens: int) -> None:
        uncached = max(self._router.uncached_tokens(replica, tokens, request.job.keys), 0)
        replica.backlog.add(request.job, uncached)
        if not request.needs.resumes:  # The loss of a replica is not held against a tenant.
            request.account.prompt_cost += INPUT_COST * uncached
        replica.prefixes.promise(request.job.keys)
        self._replicas.review(replica)

    def _end_reservation(self, request: RequestState) -> None:
        if decoder := request.reserved:
            request.reserved = None
            decoder.reserved -= 1
            decoder.reserved_for_batches -= request.job.is_batch
            self._replicas.review(decoder)

    def _needs(self, request: RequestState, resumes: bool = False) -> Needs:
        version = request.group.weights_version
        if version is None and self.pins and self._revision_of(request).base == self._replicas.desired.base:
            version = self.pins.get(request.job.call)
        return Needs(
            request.job.revision,
            request.job.adapter,
            version,
            resumes=resumes,
            trial=request.group.crashes >= CRASHES_BEFORE_TRIAL,
            bulk=request.job.place > 0 and not (resumes or request.output),
            batch=request.job.is_batch,
        )

    def _able(self, needs: Needs) -> list[ReplicaHandle]:
        return self._suiting(needs, self._replicas.ready(GENERATING))

    def _suiting(self, needs: Needs, replicas: Iterable[ReplicaHandle]) -> list[ReplicaHandle]:
        """Those that can run its revision, with its adapter, and its first weights or the current ones."""
        if self.paused_since is not None:
            return []
        pools = self._revisions.suiting[needs.revision]
        replicas = (replica for replica in replicas if replica.pool in pools and not replica.is_pausing)
        if needs.adapter:
            replicas = (replica for replica in replicas if needs.adapter in replica.status.adapters)
        version = needs.weights_version
        current = self._replicas.version_on(self._replicas.desired_for(needs.revision))
        if (turns := self._replicas.turns) and not turns.is_open:
            version = current if version is None else version
            if not needs.resumes and any(
                each.record.id not in turns.first for each in self._replicas.ready(GENERATING)
            ):
                replicas = (replica for replica in replicas if replica.record.id not in turns.first)
        if version is not None:
            return [each for each in replicas if each.status.weights_version == version]
        return [each for each in replicas if each.status.weights_version >= current]

    def _lasting_obstacle(self, needs: Needs) -> str | None:
        if needs.revision in self._revisions.stranded:
            return "The model's revision that took the request in has been withdrawn. /cluster says why."
        desired, adapter = self._replicas.desired_for(needs.revision), needs.adapter
        if needs.weights_version is not None and needs.weights_version < desired.weights_version:
            return "The request's replica was lost, and the weights that it began with have been replaced."
        if self._replicas.lost_weights and desired is self._replicas.desired:
            return self._replicas.lost_weights
        if not adapter:
            return None
        if adapter not in desired.standing:
            return "The request's adapter has been unloaded."
        outcomes = [
            replica.record.outcomes.get(adapter) for replica in self._able(needs._replace(adapter=None))
        ]
        if outcomes and all(outcome and outcome.error for outcome in outcomes):
            return "No replica could load the request's adapter. /cluster says why."
        return None

    def _has_prefix(self, replica: ReplicaHandle, request: RequestState) -> bool:
        uncached = self._router.uncached_tokens(replica, request.length, request.job.keys)
        return uncached <= self._threshold_for(request)

    def _threshold_for(self, request: RequestState) -> int:
        return self._revision_of(request).config.prefill_threshold

    def _revision_of(self, request: RequestState) -> Revision:
        return self._revisions.known[request.job.revision]

    def _is_own(self, request: RequestState, replica: ReplicaHandle) -> bool:
        """Only the decode pool of its own build is sure to suit the pages of a request's prefill pool."""
        return replica.record.build == self._revision_of(request).build


def _can_pass_pages(one: ReplicaHandle, other: ReplicaHandle) -> bool:
    return one.record.build == other.record.build or one.revision.page_format == other.revision.page_format
