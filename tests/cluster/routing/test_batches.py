"""Batches' lines at the gate and in the queue."""

from collections import Counter

import pytest

from podline.cluster.config.autoscaling import load_of
from podline.cluster.routing.gate import Call
from podline.workers.config.tenant import BATCH_PRIORITY, Tenant
from podline.workers.protocol.replica_messages import Demand, Status
from support.routing import Ingress

ONE, THREE = Tenant("one", tokens_per_minute=600), Tenant("three", weight=3)


@pytest.fixture
def ingress(tiny_model):
    return Ingress(tiny_model, max_queued_requests=0).with_one_replica()


def test_lines_get_in_by_weight_as_others_are_answered_and_take_no_room(ingress):
    gate, started = ingress.dispatcher.gate, []

    def enter(tenant):
        gate.enter(call := Call(1, BATCH_PRIORITY, lambda: started.append(call), None, tenant.in_a_batch()))

    gate.pause(True)
    for tenant in 10 * [ONE] + 10 * [THREE]:
        enter(tenant)
    assert not (started or gate.started)
    gate.pause(False)
    assert Counter(each.tenant.name for each in started) == {"one": 2, "three": 6}
    gate.note_answer(started[0].number)
    gate.leave(started[1])
    assert (len(started), gate.started) == (10, 9)
    for _ in range(4):
        gate.enter(Call(1, 0, lambda: None, None, ONE))


def test_a_live_request_passes_the_batches_of_every_ingress_and_those_ask_for_no_replica(ingress):
    ingress.replicas.ingresses, replica = [None] * 2, ingress.replicas.connected["a"]
    ingress.dispatcher.receive(replica, status := Status(running=4, waiting=2, batched=6, kv_usage=0.8), 1)
    for number in range(10):
        ingress.submit(f"line {number}", priority=BATCH_PRIORITY, tenant=ONE.in_a_batch())
    ingress.submit("live", tenant=ONE)
    assert ingress.given("a") == ["line 0", "line 1", "line 2", "live"]
    ingress.generate("a", "line 0", [5, 6])
    ingress.dispatcher.tick(1)
    assert replica.demand == Demand(0, 0) and load_of(status, ingress.pools.generating) == 0
    assert (
        ingress.dispatcher.gate.limits.buckets["one"].spent
        == ingress.dispatcher.shares.accounts["one"].clock - 0.75
        == 0
    )
    assert ingress.dispatcher.batch_shares.accounts["one"].usage.output_tokens == 2
