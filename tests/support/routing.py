"""A real dispatcher, with lists where its links would be."""

import itertools
from collections import defaultdict

import numpy as np

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Revision
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import Record, State
from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import DEFAULT
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.replica_messages import GROUP_SIZE, Job, Loss, Status, Submit
from podline.workers.protocol.work import Finish, Outputs, Remark


class Ingress:
    """It is also the dispatcher's sink."""

    def __init__(self, model, slots=4, **settings):
        self.config = parse_config({"model": str(model), "replicas": 2, "recovery_timeout": 60} | settings)
        self.pools, self._slots = Pools.of(self.config), slots
        self.replicas = ReplicaSet(Revision(self.config, self.pools))
        self.dispatcher = Dispatcher(self.replicas, self)
        self.sent, self.failures, self._calls = defaultdict(list), {}, itertools.count(1)

    def publish(self, now, **states):
        endpoint = Endpoint("127.0.0.1", 1, "secret")
        records = [
            Record(name, Role.BOTH, state, endpoint=endpoint, slots=self._slots, kv_tokens=4096)
            for name, state in states.items()
        ]
        unlinked, gone = self.replicas.update_records(records, now)
        for record in unlinked:
            replica = self.replicas.connect(record, self.sent[record.id].append, lambda: None, now)
            self.dispatcher.receive(replica, Status(), now)
        return [record.id for record in gone]

    def with_one_replica(self):
        self.publish(1, a=State.READY)
        return self

    def submit(self, name, now=1, length=3, priority=0, keys=(), prompts=1, choices=1, tenant=DEFAULT):
        """The later sequences of a call are named `name/1`, `name/2` and so on."""
        call = next(self._calls)
        for place in range(prompts * choices):
            prompt, choice = divmod(place, choices)
            request_id, group = (
                f"{name}/{place}" if place else name,
                f"{call} {prompt} {choice // GROUP_SIZE}",
            )
            job = Job(
                request_id, bytes, length, keys, False, None, group, priority, place, call, tenant=tenant
            )
            self.dispatcher.submit(job, now)

    def given(self, name):
        return [each.request_id for each in self.sent[name] if isinstance(each, Submit)]

    def hear(self, name, now):
        self.dispatcher.receive(self.replicas.connected[name], Status(), now)

    def generate(self, name, request_id, tokens, now=1, finished=False):
        number = self.dispatcher.requests[request_id].number
        remarks = {number: Remark(finish=Finish.STOP)} if finished else {}
        outputs = Outputs(now, 0, np.array([[number, 0, len(tokens), *tokens]]), remarks)
        self.dispatcher.receive(self.replicas.connected[name], outputs, now)

    def lose(self, name, now, loss=Loss.DRAIN):
        self.dispatcher.lose(self.replicas.connected[name], loss, "was lost", now)

    def fail(self, request_id, message, retryable):
        self.failures[request_id] = message

    def deliver(self, engine_index, outputs, rows): ...
    def retire(self, engine_index): ...
