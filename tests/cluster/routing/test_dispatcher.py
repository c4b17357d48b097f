"""The dispatcher by itself: messages and times go in, and messages come out."""

from collections import defaultdict
from types import SimpleNamespace

import pytest

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import Record, State
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.replica_messages import Demand, Job, Loss, Outputs, Status, Submit


class Ingress:
    """It stands in for the links, and is the dispatcher's sink."""

    def __init__(self, model):
        config = parse_config({"model": str(model), "replicas": 2, "recovery_timeout": 60})
        pools = Pools.of(config)
        self.replicas = ReplicaSet(pools)
        self.dispatcher = Dispatcher(config, pools, self.replicas, self)
        self.sent, self.failures = defaultdict(list), {}

    def publish(self, now, **states):
        endpoint = Endpoint("127.0.0.1", 1, "secret")
        records = [
            Record(name, Role.BOTH, state, endpoint=endpoint, slots=4, kv_tokens=4096)
            for name, state in states.items()
        ]
        unlinked, gone = self.replicas.update_records(records, now)
        for record in unlinked:
            replica = self.replicas.connect(record, self.sent[record.id].append, lambda: None, now)
            self.dispatcher.receive(replica, Status(), now)
        return gone

    def submit(self, request_id, now, prompt=(1, 2, 3), priority=0):
        self.dispatcher.submit(
            Job(request_id, bytes, len(prompt), prompt[15::16], False, None, request_id, priority), now
        )

    def hear(self, name, now):
        self.dispatcher.receive(self.replicas.connected[name], Status(), now)

    def generate(self, name, request_id, tokens, now, finished=False):
        output = SimpleNamespace(request_id=request_id, new_token_ids=tokens, finished=finished)
        self.dispatcher.receive(
            self.replicas.connected[name], Outputs(SimpleNamespace(outputs=[output])), now
        )

    def lose(self, name, now, loss=Loss.DRAIN):
        self.dispatcher.lose(self.replicas.connected[name], loss, "was lost", now)

    def fail(self, request_id, message, retryable):
        self.failures[request_id] = message

    def unpack(self, packed):
        return packed

    def deliver(self, engine_index, outputs): ...
    def retire(self, engine_index): ...


@pytest.fixture
def ingress(tiny_model):
    ingress = Ingress(tiny_model)
    ingress.publish(1, a=State.READY, b=State.READY)
    return ingress


def test_a_draining_replica_keeps_its_requests_until_it_leaves_and_gets_no_more(ingress):
    ingress.submit("old", now=1)
    ingress.generate("a", "old", [7, 8], now=2)
    ingress.publish(3, a=State.DRAINING, b=State.READY)
    ingress.submit("new", now=3)
    ingress.submit("newer", now=3)
    assert ingress.sent == {"a": [Submit("old", b"")], "b": [Submit("new", b""), Submit("newer", b"")]}
    ingress.lose("a", now=4)
    ingress.hear("b", now=5)
    assert ingress.sent["b"][2:] == [Submit("old", b"", earlier_output=(7, 8))]
    assert ingress.dispatcher.counters == {"requests_migrated": 1}


def test_a_suspect_goes_only_to_a_replica_that_has_spoken_since_the_crash(ingress):
    ingress.submit("suspect", now=1)
    ingress.lose("a", now=2, loss=Loss.CRASH)
    assert ingress.sent["b"] == []
    ingress.hear("b", now=3)
    assert ingress.sent["b"] == [Submit("suspect", b"")]


def fill(ingress):
    """Each replica has four slots, and takes two requests more."""
    for number in range(12):
        ingress.submit(f"early-{number}", now=1)


def test_waiting_requests_go_by_priority_and_count_for_the_autoscaler(ingress):
    fill(ingress)
    for name, priority in [("first", 0), ("second", 0), ("urgent", -1)]:
        ingress.submit(name, now=1, priority=priority)
    ingress.dispatcher.tick(now=1)
    assert ingress.sent["a"].pop() == Demand(requests=2, tokens=4)
    for submit in ingress.sent["a"][:3]:
        ingress.generate("a", submit.request_id, [7], now=2, finished=True)
    assert [submit.request_id for submit in ingress.sent["a"][6:]] == ["urgent", "first", "second"]


def test_a_replica_with_room_takes_the_waiting_prompt_that_it_has_cached(ingress):
    ingress.submit("turn 1", now=1, prompt=range(1000))
    fill(ingress)
    ingress.submit("turn 2", now=1, prompt=range(1100))
    ingress.generate("a", "turn 1", [7], now=2, finished=True)
    assert ingress.sent["a"][-1].request_id == "turn 2"


def test_a_request_waits_for_a_replica_for_the_recovery_timeout(ingress):
    for name in "ab":
        ingress.lose(name, now=2)
    ingress.submit("patient", now=10)
    ingress.dispatcher.tick(now=70)
    assert not ingress.failures and not ingress.replicas.healthy
    ingress.dispatcher.tick(now=70.1)
    assert "within 60 s" in ingress.failures["patient"] and not ingress.dispatcher.requests


def test_a_replica_whose_record_stands_still_is_shown_as_failed_and_then_forgotten(ingress):
    ingress.lose("a", now=2)
    assert [(each["state"], each["detail"]) for each in ingress.replicas.describe(now=2)] == [
        (State.FAILED, "was lost"),
        (State.READY, ""),
    ]
    assert not any(ingress.publish(now, a=State.FAILED, b=State.READY) for now in range(2, 32))
    assert ingress.publish(32, a=State.FAILED, b=State.READY) == ["a"]
