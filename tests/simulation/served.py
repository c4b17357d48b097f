"""One model at one ingress: the real dispatcher, gate and fronts, with clients that check what they get."""

from collections import Counter

from podline.cluster.routing.dispatcher import POISONOUS, Dispatcher
from podline.cluster.routing.fronts import Fronts
from podline.cluster.routing.gate import Call
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import PauseMode
from podline.cluster.state.records import State, SyncStatus
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_tiers import Tier, page_key
from podline.workers.protocol.page_hashes import PageHashes
from podline.workers.protocol.replica_messages import Goodbye, Job, Loss, Refusal, Submit
from simulation.model import INVALID
from simulation.world import FAILURE_TIMEOUT, PERIOD, Link

_FLOW_SECONDS = 4 * PERIOD
_SYNC_STATUS = SyncStatus(0, False, frozenset(), False, {})


class WatchedDispatcher(Dispatcher):
    def __init__(self, replicas, served):
        super().__init__(replicas, served)
        self._served = served

    def lose(self, replica, loss, reason, now):
        self._served.admin.note_loss(replica.status.weights_version)
        if loss.is_suspicious and not replica.is_lost:
            self._served.note_crash(replica)
        super().lose(replica, loss, reason, now)


class Served:
    def __init__(self, ingress, first):
        self.ingress, self.cluster, self.world = ingress, ingress.cluster, ingress.world
        self.admin, self.sequences, self.links = self.cluster.admins[first.name], {}, {}
        self.replicas = ReplicaSet(first)
        self.replicas.follow(self.admin.desired)
        self.dispatcher = WatchedDispatcher(self.replicas, self)
        self.fronts, self.gate = Fronts(self.replicas, self.dispatcher), self.dispatcher.gate
        self.calls, self._leaving, self.used = {}, [], Counter()

    def ask(self, request, numbers):
        def displace():
            assert not any(each.tokens for each in request.sequences), (
                "an answer that had begun was displaced"
            )
            self._leaving.append((request, "refused"))

        revisions = self.replicas.revisions
        if not request.take_in(revisions.known[self.replicas.choose(numbers)]):
            request.outcome = "too long"
            return
        self.fronts.begin_call(request.revision.number)
        request.least_version = self.replicas.version_on(self.replicas.desired_for(request.revision.number))
        self.calls[request], queue = None, revisions.lead.config.max_queued_requests
        proceed, size = lambda: self._submit(request), len(request.sequences)
        request.call = Call(size, request.priority, proceed, displace, request.tenant, input_guess=size)
        live = [each for each in self.calls if not each.tenant.is_in_a_batch]
        try:
            self.gate.enter(request.call)
        except Refusal as refusal:
            if str(refusal) == self.replicas.lost_weights:
                self.leave(request, "lost weights")
                return
            assert request in live, "a batch's line was refused"
            assert len(live) > queue or sum(len(each.sequences) for each in live) > queue, (
                "a call was refused with room left"
            )
            self.leave(request, "refused")
        else:
            # Only a tenant that is within its share gets in beyond the first bound.
            own = sum(each.call.size for each in live if each.tenant == request.tenant)
            most = self.cluster.most_slots + queue
            weights = {each.tenant.name: each.tenant.weight for each in (*live, request)}
            most *= 2 if own <= max(most * request.tenant.weight / sum(weights.values()), 1) else 1
            assert self.gate.sequences <= most or request not in live, (
                "an ingress's queue has outgrown its bound"
            )
        self._let_leave()

    def leave(self, request, outcome):
        if not request.outcome:
            request.outcome = outcome
            ids = [each.id for each in request.sequences if self.sequences.pop(each.id, None)]
            self.dispatcher.abort(ids, self.world.now)
            self.gate.leave(request.call)
            self.fronts.end_call(request.revision.number, self.world.now)
            del self.calls[request]

    def receive(self, link, message):
        if message is None or isinstance(message, Goodbye):
            self.dispatcher.lose(
                link.handle, message.loss if message else Loss.CRASH, "was lost", self.world.now
            )
        else:
            self.dispatcher.receive(link.handle, message, self.world.now)
        self._let_leave()

    # The dispatcher's sink.

    def deliver(self, engine_index, outputs, rows):
        for made in rows:
            sequence, version = self.sequences[made.job.id], outputs.weights_version
            self.used[payer := (made.job.is_batch, made.job.tenant.name)] += len(made.tokens)
            if sequence.version is None:
                self.used[payer] += made.job.prompt_length * (not made.job.repeats_prompt)
                sequence.first_token_at = self.world.now
                assert version >= sequence.request.least_version, "an answer comes from older weights"
            elif version != sequence.version:
                is_allowed = sequence.request.is_kept and version > sequence.version
                assert is_allowed, "a sequence mixes versions of the weights"
            sequence.take(outputs, made.row, made.remark)
            assert sequence.tokens[-len(made.tokens) :] == made.tokens, "a row is read wrongly"
            if sequence.finish:
                self._finish(sequence)

    def record(self, engine_index, figures):
        self.cluster.events["preemptions"] += figures.tally.preemptions

    def refuse(self, request_id, message):
        sequence = self.sequences.pop(request_id)
        assert sequence.work.grammar == INVALID or sequence.is_at_dead_end, (
            f"a request was refused: {message}"
        )
        self._leaving.append((sequence.request, "invalid"))

    def fail(self, request_id, message, retryable):
        sequence = self.sequences.pop(request_id)
        if message == POISONOUS:
            crashes = sequence.prompt.crashes
            assert len(crashes) >= 3, "a request was failed before its third crash"
            assert sequence.prompt.poison or len(set(crashes)) > 1, (
                "a bystander was failed for another's crashes"
            )
            outcome = "poisonous"
        elif "withdrawn" in message:
            assert self.cluster.may_strand(sequence.request), f"a roll-out has failed a request: {message}"
            outcome = "withdrawn"
        elif message == self.replicas.lost_weights:
            outcome = "lost weights"
        else:
            may_fail = self.admin.has_forced_an_update or self.admin.has_lost_a_replica_in_an_update
            assert "replaced" in message and may_fail, f"a request failed: {message}"
            outcome = "outdated"
        self._leaving.append((sequence.request, outcome))

    def retire(self, engine_index):
        pass

    def _finish(self, sequence):
        del self.sequences[sequence.id]
        request = sequence.request
        if all(each.finish for each in request.sequences):
            versions = {each.version for each in request.sequences}
            may_mix = self.admin.has_forced_an_update or request.is_kept
            assert len(versions) == 1 or may_mix, "a request mixes versions"
            self._leaving.append((request, "answered"))

    def _let_leave(self):
        while self._leaving:
            self.leave(*self._leaving.pop())

    def _submit(self, request):
        for place, sequence in enumerate(request.sequences):
            self.sequences[sequence.id], work = sequence, sequence.work
            family = next(each.id for each in request.sequences if each.prompt is sequence.prompt)
            (hashes := PageHashes(request.revision.pools.generating.last, work)).cover(work.prompt)
            job = Job(
                sequence.id,
                lambda work=work: work,
                len(work.prompt),
                list(map(page_key, hashes)),
                bool(work.prompt_logprobs),
                work.adapter or None,
                family,
                request.priority,
                place,
                request.call.number,
            )
            job = job._replace(revision=request.revision.number, tenant=request.tenant)
            self.dispatcher.submit(job._replace(repeats_prompt=family != sequence.id), self.world.now)

    def note_crash(self, handle):
        sequences = [self.sequences[request_id] for request_id in handle.backlog]
        running = [each for each in sequences if self.dispatcher.requests[each.id].replica in (handle, None)]
        for prompt in dict.fromkeys(each.prompt for each in running):
            prompt.crashes.append(self.links[handle.record.id].broken_by)
            assert prompt.crashes.count(prompt) <= 3, "a poisonous request has cost more than three restarts"

    def tick(self):
        now, admin = self.world.now, self.admin
        links = list(self.links.values())
        self.dispatcher.tick(now)
        for link in links:
            if link.handle.is_lost:
                was_calm = max(link.calm_from, link.replica.awake_from) + FAILURE_TIMEOUT < now
                assert link.replica.is_dead or not was_calm, "a healthy replica was taken for silent"
        self._let_leave()
        self.follow_admin()
        for sequence in self.sequences.values() if admin.desired.pause else ():
            sequence.request.is_kept = True

    def follow_admin(self):
        self.replicas.follow(desired := self.admin.desired)
        self.dispatcher.changeover.follow(desired.turns_in_force, self.world.now)
        self.dispatcher.pause.follow(
            PauseMode.WAIT if self.admin.is_holding else desired.pause, self.world.now
        )

    def report(self):
        return self.fronts.report(_SYNC_STATUS, self.dispatcher.totals, self.world.now)

    def read_records(self):
        now, records = self.world.now, self.world.records
        ours = [each for each in records.values() if each.model in ("", self.replicas.name)]
        unlinked, gone = self.replicas.update_records(ours, now)
        for record in gone:
            del records[record.id]
        for record in unlinked:
            replica = self.cluster.replicas.get(record.id)
            if record.id not in self.links and replica and not replica.is_dead and replica.awake_from <= now:
                self._connect(record, replica)
        self._check_flow()

    def close(self):
        assert not self.calls, "a model was closed under its calls"
        for link in list(self.links.values()):
            link.handle.is_lost = True
            link.handle.close()

    def _connect(self, record, replica):
        link = self.links[record.id] = Link(self.world, self.ingress, replica)
        link.served = self
        replica.greet(link)

        def close():
            del self.links[record.id]
            link.to_replica(None)

        def send(message):
            sequence = isinstance(message, Submit) and message.is_owed and self.sequences[message.request_id]
            if sequence and self._is_crowded_out(sequence, link.handle):
                sequence.passes_others_at.add(replica)
            link.to_replica(message)

        link.handle = self.replicas.connect(record, send, close, self.world.now)

    def _is_crowded_out(self, sequence, handle):
        """Whether another tenant has over a quarter of what a replica holds, and more than this one will."""
        jobs = (self.dispatcher.requests[each].job for each in handle.backlog if each != sequence.id)
        counts = Counter(job.tenant.name for job in jobs if not job.is_batch)
        enough = max(counts[sequence.request.tenant.name] + 1, counts.total() // 4)
        return any(count > enough for count in counts.values())

    def knows_all_caches(self):
        """Of the replicas that it still hears."""
        return all(
            link.handle.prefixes._held.get(tier, (1, None))[1] == link.replica.keys(tier)
            for link in self.links.values()
            if link.handle.last_status
            and link in link.replica.links
            and not (link.is_cut or link.replica.is_dead)
            for tier in (Tier.DEVICE, Tier.HOST)
        )

    def find_leak(self):
        dispatcher, handles = self.dispatcher, self.replicas.connected.values()
        held = {
            "requests": dispatcher.requests or dispatcher.groups or dispatcher.placer.waiting.lanes,
            "adapters": dispatcher.adapters_in_use,
            "pins": dispatcher.placer.pins,
            "trials": dispatcher.trials.claimed or dispatcher.trials.seated,
            "false beliefs about caches": not self.knows_all_caches(),
            "tickets": self.gate.sequences
            or self.gate.started
            or any(each.held for each in self.gate.limits.buckets.values()),
            "accounts": any(
                each.requests
                or each.queued
                or each.usage.input_tokens + each.usage.output_tokens != self.used[is_batch, name]
                for is_batch, shares in enumerate([dispatcher.shares, dispatcher.batch_shares])
                for name, each in shares.accounts.items()
            ),
            "books": any(
                len(each.backlog)
                or each.backlog.tokens
                or each.reserved
                or each.reserved_for_batches
                or each.loans
                for each in handles
            ),
        }
        return next((name for name, value in held.items() if value), None)

    def _check_flow(self):
        """No request that is under no suspicion waits while a healthy replica has nothing to do."""
        long_ago, desired = self.world.now - _FLOW_SECONDS, self.admin.desired
        if (
            not self.dispatcher.placer.waiting.lanes
            or desired.pause
            or max(self.ingress.awake_from, self.admin.updated_at) > long_ago
        ):
            return
        turns = self.replicas.turns
        idle = [
            replica
            for link in self.links.values()
            if (replica := link.replica).idle_since is not None
            and max(replica.idle_since, replica.awake_from, link.calm_from) < long_ago
            and (replica.record.state, replica.is_dead) == (State.READY, False)
            and replica.scheduler.weights_version
            == self.replicas.version_on(desired.on(replica.revision.base))
            and not (turns and not turns.is_open and replica.record.id in turns.first)
            and not (replica.leases or link.handle.reserved)
        ]
        for needs, lane in self.dispatcher.placer.waiting.lanes.items():
            own = self.replicas.revisions.known[needs.revision]
            can_decode = any(each.role != Role.PREFILL and each.revision.can_run(own) for each in idle)
            can_prefill = any(each.role == Role.PREFILL and each.revision.build == own.build for each in idle)
            is_current = needs.weights_version in (None, self.replicas.version_on(desired.on(own.base)))
            is_plain = is_current and not (needs.trial or needs.adapter)
            if is_plain and can_decode and (can_prefill or not needs.prefill):
                assert lane.requests[0].waiting_since > long_ago, "a request waits while a replica is idle"
