"""One epoch of a replica: the real scheduler, in a shell like the one that serves its links."""

import itertools
from dataclasses import replace

from podline.cluster.config.autoscaling import load_of
from podline.cluster.replica.link_server import INGRESS_PATIENCE, Seat
from podline.cluster.state.records import Record, State
from podline.workers.config.replica_spec import Role
from podline.workers.protocol import replica_messages as messages
from podline.workers.protocol.kv_transfer import Purpose
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.replica_messages import Goodbye, Loss
from podline.workers.scheduler.scheduler import Connected, Disconnected, Leave
from simulation.admin import ADAPTERS
from simulation.engine import Engine
from simulation.world import FAILURE_TIMEOUT, PERIOD


class Replica(Engine):
    def __init__(self, cluster, revision, name, role, epoch):
        self.revision, self.admin = revision, cluster.admins[revision.name]
        self.cluster, due = cluster, self.admin.desired.on(revision.base).weights
        holds = frozenset([due.id] if due and due.arrays and self._can_copy(due) else ())
        version = due.version if holds else due.files_version if due else 0
        spec = replace(revision.pools.specs[role], weights_version=version)
        pages, weights = 1 + int(revision.sequences * spec.pages_per_sequence), revision.model.weights
        address = f"{name}/{epoch}"
        super().__init__(cluster.world, cluster.network, address, spec, pages, 2 * pages, weights=weights)
        self.role, self.slots = role, spec.last.dp * spec.limits.slots
        self.links, self._by_client, self._clients = {}, {}, itertools.count()
        self._held = {}  # for each client, the ids of the requests that it has sent and not called off
        self._demands = {}
        self.seat = Seat(self.send)
        self.idle_since = self.world.now
        self._has_adapters_at = self.world.now + self.world.dice.uniform(0, 2)
        endpoint = Endpoint(name, epoch, "")
        self.record = Record(name, role, State.READY, epoch=epoch, endpoint=endpoint, slots=self.slots)
        earlier = self.world.records.get(name, self.record)
        self.record = replace(self.record, model=revision.name, build=revision.build, holds=holds)
        self.publish(kv_tokens=spec.tokens_in(pages), last_crash=earlier.last_crash)
        self.later(self.world.dice.uniform(0, PERIOD), self._report)

    def _can_copy(self, task):
        return any(
            task.id in each.record.holds for each in self.cluster.replicas.values() if not each.is_dead
        )

    def _version_to_have(self):
        """As the reconciler does, it first copies the arrays that are to be had."""
        desired, holds = self.admin.desired.on(self.revision.base), self.record.holds
        tasks = [each for each in desired.standing.values() if each.arrays]
        self.publish(holds=frozenset(each.id for each in tasks if self._can_copy(each)))
        must_wait = (turns := desired.turns_in_force) and self.record.id in turns.last
        lacks_them = desired.weights and desired.weights.arrays and desired.weights.id not in holds
        return self.scheduler.weights_version if must_wait or lacks_them else desired.weights_version

    @property
    def requests(self):
        return self.scheduler.requests

    @property
    def leases(self):
        return self.scheduler.leases.open

    def publish(self, **changes):
        self.world.records[self.record.id] = self.record = replace(self.record, **changes)

    def greet(self, link):
        self.links[link] = client = next(self._clients)
        self._by_client[client], self._held[client] = link, set()
        self.put(Connected(client))

    def drop(self, link):
        del self._by_client[client := self.links.pop(link)], self._held[client]
        self._demands.pop(client, None)
        self.seat.free(client)
        self.put(Disconnected(client))

    def send(self, client, message):
        if link := self._by_client.get(client):
            link.to_ingress(message)

    def end(self, loss, cause):
        """Without a `loss` it vanishes, and says nothing."""
        if self.is_dead:
            return
        self.is_dead = True
        for link in self.links:
            link.broken_by = cause
            if loss:
                link.to_ingress(Goodbye(loss))
            else:
                link.cut()
        if loss:
            last_crash = self.record.endpoint if loss.is_suspicious else self.record.last_crash
            self.publish(state=State.FAILED, endpoint=None, holds=frozenset(), last_crash=last_crash)
        self.cluster.note_end(self, loss)

    def drain(self, seconds, to_move=2):
        """Its requests have `seconds` to finish, and then `to_move` to fetch their pages."""
        self.publish(state=State.DRAINING)
        self.admin.note_loss(self.scheduler.weights_version)
        if self.role == Role.PREFILL or not self.spec.has_peers:
            self.later(seconds, self.end, Loss.DRAIN, object())
        else:
            self.later(seconds, self.put, Leave())
            self.later(seconds + to_move, self.end, Loss.DRAIN, object())

    def end_lease(self):
        for lease in list(self.leases.values())[:1]:
            lease.deadline = 0
            self.put(None)

    def receive(self, link, message):
        if (client := self.links.get(link)) is None:
            return
        link.heard_by_replica = self.world.now
        match message:
            case None:
                self.drop(link)
            case messages.Demand(requests, tokens):
                self._demands[client] = requests, tokens
            case messages.ClaimSeat():
                self.seat.claim(client)
            case messages.FreeSeat():
                self.seat.free(client)
            case _:
                self._check(client, message)
                self.hear(client, message)

    def _check(self, client, message):
        held = self._held[client]
        match message:
            case messages.Abort(request_ids):
                held.difference_update(request_ids)
            case messages.PauseRequests():
                held.clear()
            case messages.Submit() | messages.Prefill():
                assert message.request_id not in held, "a request was sent to a replica that has it"
                theirs = self.cluster.sequences[message.request_id].request.revision
                assert self.revision.name == theirs.name, "a request was sent to another model"
                assert self.revision.can_run(theirs), "a replica has other weights or lower limits"
                if isinstance(message, messages.Submit):
                    self._check_submit(client, message)
                held.add(message.request_id)
                self.idle_since = None

    def _check_submit(self, client, message):
        sequence = self.cluster.sequences[message.request_id]
        ticket, prompt = message.ticket, sequence.prompt
        length = len(message.work.prompt) + len(message.earlier_output)
        assert not ticket or ticket.tokens < length, "pages hold tokens that the client has not got"
        is_prefilled = ticket and ticket.purpose == Purpose.PREFILL
        if not is_prefilled and prompt.choices == 1 and self.seat.claims[:1] != [client]:
            # Beyond the first bound come only requests that would go before those that it has.
            most, held = self.slots + max(self.slots // 4, 2), self._held[client]
            if not sequence.request.tenant.is_in_a_batch:  # It needn't count those that it displaces.
                held = [
                    each for each in held if not self.cluster.sequences[each].request.tenant.is_in_a_batch
                ]
            ahead = [
                each
                for each in map(self.cluster.sequences.get, held if len(held) >= most else ())
                if len(each.request.sequences) == 1
                and each.work.priority <= message.work.priority
                and len(each.work.prompt) + len(each.tokens) <= length
                and (each.work.tenant == message.work.tenant or self not in sequence.passes_others_at)
            ]
            assert len(ahead) < most and len(held) < 2 * most + messages.GROUP_SIZE, (
                "a replica's queue has outgrown its bound"
            )

    def after_turn(self):
        for client, held in self._held.items():
            held -= {each for each in held if (client, each) not in self.requests}
        if not self.requests and self.idle_since is None:
            self.idle_since = self.world.now

    def finish_step(self, plan, result):
        if self.cluster.has_poison and (prompt := self._find_poison(plan)):
            self.end(Loss.CRASH, prompt)
        else:
            super().finish_step(plan, result)

    def _find_poison(self, plan):
        for number in plan.rows.slots.tolist():
            rank, slot = divmod(number, self.spec.limits.slots)
            if (rows := self.scheduler.ranks[rank].rows).since[slot] <= plan.step:
                request = rows.requests[slot]
                prompt, position = self.cluster.sequences[request.key.id].prompt, rows.length[slot]
                position -= len(request.work.prompt)
                made_here = position - len(getattr(request.message, "earlier_output", ()))
                if prompt.poison and prompt.poison(self.role, position, made_here):
                    return prompt
        return None

    def _report(self):
        now = self.world.now
        self.apply(ADAPTERS if now > self._has_adapters_at else (), self._version_to_have())
        status = replace(self.scheduler.status(), seat_claims=len(self.seat.claims))
        for link in list(self.links):
            if now - max(link.heard_by_replica, self.awake_from) > INGRESS_PATIENCE * FAILURE_TIMEOUT:
                link.to_ingress(Goodbye(Loss.SILENCE))
                self.drop(link)
            else:
                link.to_ingress(status)
        requests, tokens = map(
            sum, zip((status.waiting, status.waiting_tokens), *self._demands.values(), strict=True)
        )
        load = load_of(replace(status, waiting=requests, waiting_tokens=tokens), self.spec)
        self.publish(beat=self.record.beat + 1, load=load)
        self.later(PERIOD, self._report)
