"""Tenants at the gate, in the queue, and against their limits."""

import itertools
from collections import Counter

import pytest

from podline.cluster.routing.gate import Call
from podline.cluster.routing.limits import Limits
from podline.cluster.state.records import State
from podline.cluster.state.usage import Usage
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.replica_messages import Refusal
from support.routing import Ingress

ONE, THREE, LIMITED = Tenant("one"), Tenant("three", weight=3), Tenant("limited", tokens_per_minute=600)


@pytest.fixture
def ingress(tiny_model):
    return Ingress(tiny_model, max_queued_requests=36).with_one_replica()


def test_the_queues_bound_is_shared_by_weight_and_a_flood_is_refused_alone(ingress):
    gate, inside = ingress.dispatcher.gate, Counter()

    def enter(tenant, priority=0):
        gate.enter(Call(1, priority, lambda: None, lambda: inside.subtract([tenant.name]), tenant))
        inside[tenant.name] += 1

    for tenant, priority, most in (ONE, -5, 40), (THREE, 0, 30):
        with pytest.raises(Refusal, match="queue is full"):
            for _ in range(50):
                enter(tenant, priority)
        assert inside[tenant.name] == most
    with pytest.raises(Refusal, match="queue is full"):
        enter(ONE, -5)
    enter(Tenant("light"), priority=9)
    assert inside.total() == gate.sequences == 40 and inside["light"] == 1


def test_large_calls_that_have_begun_keep_no_other_tenant_out(ingress):
    gate = ingress.dispatcher.gate
    for _ in range(2):
        gate.enter(call := Call(20, 0, lambda: None, pytest.fail, ONE))
        gate.note_answer(call.number)
    for tenant, most in (ONE, 40), (THREE, 70), (Tenant("large", weight=100), 80):
        with pytest.raises(Refusal, match="queue is full"):
            for _ in range(50):
                gate.enter(call := Call(1, 0, lambda: None, pytest.fail, tenant))
                gate.note_answer(call.number)
        assert gate.sequences == most


def serve(ingress, count, tokens):
    """Ends the oldest request on the replica, again and again. Gives the tokens of each tenant."""
    made = Counter()
    for _ in range(count):
        name = next(iter(ingress.replicas.connected["a"].backlog))
        tenant = name.split()[0]
        made[tenant] += tokens[tenant]
        ingress.generate("a", name, [1] * tokens[tenant], finished=True)
        ingress.dispatcher.tick(1)
    return made


@pytest.mark.parametrize("one_is_starved", [False, True])
def test_places_go_by_tokens_and_weight_and_idle_time_earns_no_credit(ingress, one_is_starved):
    for number in range(1500):
        ingress.submit(f"one {number}", tenant=ONE)
    if one_is_starved:
        ingress.submit("starved", tenant=Tenant("starved"), priority=9)
    assert serve(ingress, 500, {"one": 100}) == {"one": 50_000}
    for number in range(1500):
        ingress.submit(f"three {number}", tenant=THREE)
    made = serve(ingress, 1000, {"one": 100, "three": 50})
    assert made["three"] / made["one"] == pytest.approx(3, rel=0.1)


def test_each_tenants_long_prompt_gets_its_turn(ingress):
    for number, tenant in itertools.product(range(100), (ONE, Tenant("two"))):
        ingress.submit(f"{tenant.name} {number}", tenant=tenant, length=9 if number == 5 else 3)
    serve(ingress, 40, {"one": 1, "two": 1})
    assert {"one 5", "two 5"} <= set(ingress.given("a"))


def test_a_light_tenant_is_sent_to_a_full_replica_at_once(ingress):
    for number in range(100):
        ingress.submit(f"one {number}", tenant=ONE)
    ingress.dispatcher.tick(1)
    ingress.submit("light", tenant=THREE)
    assert (ingress.given("a")[-1], ingress.sent["a"][-1].is_owed) == ("light", True)


def test_a_request_that_moves_and_is_aborted_counts_once_and_one_without_a_token_only_for_the_limit(ingress):
    ingress.submit("moved", length=7, tenant=ONE)
    ingress.generate("a", "moved", [1, 2])
    ingress.lose("a", 1)
    ingress.publish(2, b=State.READY)
    ingress.generate("b", "moved", [3], now=2)
    ingress.submit("unread", tenant=ONE, now=2)
    ingress.dispatcher.abort(["moved", "unread"], 2)
    account = ingress.dispatcher.shares.accounts["one"]
    assert (account.usage, account.bucket.spent) == (Usage(1, 7, 0, 3), 7 + 3 + 3)


def limits_of(count):
    for each in (ingresses := [Limits() for _ in range(count)]):
        each.follow([LIMITED, ONE], 0)
    return ingresses


def gossip(ingresses, now):
    reports = {str(number): each.report(now) for number, each in enumerate(ingresses)}
    for number, each in enumerate(ingresses):
        each.hear({name: report for name, report in reports.items() if name != str(number)}, now)


def test_retry_after_is_when_an_overdrawn_tenant_gets_in_again():
    [limits] = limits_of(1)
    limits.buckets["limited"].spent += 650
    assert limits.balance(ONE, 0) is None
    assert limits.balance(LIMITED, 0).headers == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m5s",
        "Retry-After": "6",
        "retry-after-ms": "5100",
    }
    assert [limits.balance(LIMITED, now).is_used_up for now in (5, 5.11)] == [True, False]
    assert limits.balance(LIMITED, 10_000).left == 600


def test_a_limit_holds_across_ingresses_and_for_one_that_joins():
    ingresses, admitted = limits_of(4), 0
    for now in (step / 4 for step in range(2400)):
        gossip(ingresses, now)
        for each in ingresses:
            if not each.balance(LIMITED, now).is_used_up:
                each.buckets["limited"].spent += 20
                admitted += 20
    assert admitted == pytest.approx(600 + 10 * 600, abs=4 * 20)
    gossip(ingresses := ingresses + limits_of(1), now)
    assert max(each.balance(LIMITED, now).left for each in ingresses) < 60


def test_prompts_that_wait_are_held_against_the_limit(ingress):
    (gate := ingress.dispatcher.gate).limits.follow([LIMITED], 0)
    gate.enter(call := Call(3, 0, lambda: None, lambda: None, LIMITED, input_guess=900))
    gate.note_answer(call.number)
    gossip(ingresses := [gate.limits, *limits_of(1)], 0)
    assert all(each.balance(LIMITED, 0).is_used_up for each in ingresses)
    gate.leave(call)
    gossip(ingresses, 0)
    assert [each.balance(LIMITED, 0).left for each in ingresses] == [600, 600]
