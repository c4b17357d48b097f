"""The real dispatcher and gate, in a shell like the server's, with clients that check what they get."""

from dataclasses import dataclass, field, replace

from podline.cluster.routing.dispatcher import POISONOUS, Dispatcher
from podline.cluster.routing.gate import Call
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import PauseMode
from podline.cluster.state.records import Record, State, SyncStatus
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_tiers import Tier, page_key
from podline.workers.protocol.page_hashes import PageHashes
from podline.workers.protocol.replica_messages import Goodbye, Job, Loss, Refusal
from podline.workers.protocol.work import Work
from simulation.model import INVALID, Answer
from simulation.world import FAILURE_TIMEOUT, PERIOD, Link, Process

_FLOW_SECONDS = 4 * PERIOD


@dataclass(eq=False)
class Prompt:
    work: Work
    choices: int = 1
    poison: object = None  # says whether a row of it crashes its replica now
    crashes: list = field(default_factory=list)  # the causes of those that its ingress saw it in


class Sequence(Answer):
    def __init__(self, sequence_id, prompt, work, max_model_len, request):
        super().__init__(work, max_model_len)
        self.id, self.prompt, self.request = sequence_id, prompt, request
        self.first_token_at = None


@dataclass(eq=False)
class Request:
    sent_at: float
    priority: int = 0
    sequences: list = field(default_factory=list)
    call: Call | None = None
    is_kept: bool = False  # through a pause, so that it may go on with newer weights
    outcome: str | None = None


class WatchedDispatcher(Dispatcher):
    def lose(self, replica, loss, reason, now):
        if loss.is_suspicious and not replica.is_lost:
            self._sink.note_crash(replica)
        super().lose(replica, loss, reason, now)


class Ingress(Process):
    def __init__(self, cluster, name):
        super().__init__(cluster.world)
        self.cluster, self.name, self.sequences, self.links = cluster, name, {}, {}
        self.replicas = ReplicaSet(cluster.pools)
        self.dispatcher = WatchedDispatcher(cluster.config, cluster.pools, self.replicas, self)
        self.gate = self.dispatcher.gate
        self._record = Record(
            name, None, State.READY, sync_status=SyncStatus(0, False, frozenset(), False, {})
        )
        self._leaving = []
        self.later(self.world.dice.uniform(0, PERIOD), self._tick)

    def ask(self, request):
        def displace():
            assert not any(each.tokens for each in request.sequences), (
                "an answer that had begun was displaced"
            )
            self._leaving.append((request, "refused"))

        request.call = Call(len(request.sequences), request.priority, lambda: self._submit(request), displace)
        try:
            self.gate.enter(request.call)
        except Refusal:
            request.outcome = "refused"
        most = self.cluster.most_slots + self.cluster.config.max_queued_requests
        assert self.gate.sequences <= most, "an ingress's queue has outgrown its bound"
        self._let_leave()

    def leave(self, request, outcome):
        if not request.outcome:
            request.outcome = outcome
            ids = [each.id for each in request.sequences if self.sequences.pop(each.id, None)]
            self.dispatcher.abort(ids, self.world.now)
            self.gate.leave(request.call)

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
            if sequence.version is None:
                sequence.first_token_at = self.world.now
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
        else:
            assert "replaced" in message and self.cluster.has_forced_an_update, f"a request failed: {message}"
        self._leaving.append((sequence.request, "poisonous" if message == POISONOUS else "outdated"))

    def retire(self, engine_index):
        pass

    def _finish(self, sequence):
        del self.sequences[sequence.id]
        request = sequence.request
        if all(each.finish for each in request.sequences):
            versions = {each.version for each in request.sequences}
            may_mix = self.cluster.has_forced_an_update or request.is_kept
            assert len(versions) == 1 or may_mix, "a request mixes versions"
            self._leaving.append((request, "answered"))

    def _let_leave(self):
        while self._leaving:
            self.leave(*self._leaving.pop())

    def _submit(self, request):
        for place, sequence in enumerate(request.sequences):
            self.sequences[sequence.id], work = sequence, sequence.work
            family = next(each.id for each in request.sequences if each.prompt is sequence.prompt)
            (hashes := PageHashes(self.cluster.pools.generating.last, work)).cover(work.prompt)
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
            self.dispatcher.submit(job, self.world.now)

    def note_crash(self, handle):
        sequences = [self.sequences[request_id] for request_id in handle.backlog]
        running = [each for each in sequences if self.dispatcher.requests[each.id].replica in (handle, None)]
        for prompt in dict.fromkeys(each.prompt for each in running):
            prompt.crashes.append(self.links[handle.record.id].broken_by)
            assert prompt.crashes.count(prompt) <= 3, "a poisonous request has cost more than three restarts"

    def _tick(self):
        now, cluster = self.world.now, self.cluster
        links = list(self.links.values())
        self.dispatcher.tick(now)
        for link in links:
            if link.handle.is_lost:
                was_calm = max(link.calm_from, link.replica.awake_from) + FAILURE_TIMEOUT < now
                assert link.replica.is_dead or not was_calm, "a healthy replica was taken for silent"
        self.replicas.follow(cluster.desired)
        for sequence in self.sequences.values() if cluster.desired.pause else ():
            sequence.request.is_kept = True
        self.dispatcher.pause.follow(PauseMode.WAIT if cluster.is_holding else cluster.desired.pause, now)
        self.world.records[self.name] = self._record = replace(self._record, beat=self._record.beat + 1)
        unlinked, gone = self.replicas.update_records(list(self.world.records.values()), now)
        for name in gone:
            del self.world.records[name]
        for record in unlinked:
            replica = cluster.replicas.get(record.id)
            if record.id not in self.links and replica and not replica.is_dead and replica.awake_from <= now:
                self._connect(record, replica)
        self._let_leave()
        self._check_flow()
        self.later(PERIOD, self._tick)

    def _connect(self, record, replica):
        link = self.links[record.id] = Link(self.world, self, replica)
        replica.greet(link)

        def close():
            del self.links[record.id]
            link.to_replica(None)

        link.handle = self.replicas.connect(record, link.to_replica, close, self.world.now)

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

    def _check_flow(self):
        """No request that is under no suspicion waits while a healthy replica has nothing to do."""
        long_ago, version = self.world.now - _FLOW_SECONDS, self.cluster.desired.weights_version
        if (
            not self.dispatcher.placer.waiting.lanes
            or self.cluster.desired.pause
            or max(self.awake_from, self.cluster.updated_at) > long_ago
        ):
            return
        idle = {
            replica.role
            for link in self.links.values()
            if (replica := link.replica).idle_since is not None
            and max(replica.idle_since, replica.awake_from, link.calm_from) < long_ago
            and (replica.record.state, replica.is_dead) == (State.READY, False)
            and replica.scheduler.weights_version == version
            and not (replica.leases or link.handle.reserved)
        }
        for needs, lane in self.dispatcher.placer.waiting.lanes.items():
            could_run = idle - {Role.PREFILL} and (Role.PREFILL in idle or not needs.prefill)
            if could_run and not (needs.trial or needs.adapter) and needs.weights_version in (None, version):
                assert lane.requests[0].waiting_since > long_ago, "a request waits while a replica is idle"
