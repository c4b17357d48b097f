"""The dispatcher by itself: messages and times go in, and messages come out."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from podline.cluster.state.catalog import Listing
from podline.cluster.state.records import State
from podline.workers.protocol.replica_messages import Demand, Loss
from support.routing import Ingress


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
    assert (ingress.given("a"), ingress.given("b")) == (["old"], ["new", "newer"])
    ingress.lose("a", now=4)
    ingress.hear("b", now=5)
    assert [(each.request_id, each.earlier_output) for each in ingress.sent["b"][2:]] == [("old", (7, 8))]
    assert ingress.dispatcher.counters == {"requests_migrated": 1}


def test_a_suspect_goes_only_to_a_replica_that_has_spoken_since_the_crash(ingress):
    ingress.submit("suspect", now=1)
    ingress.lose("a", now=2, loss=Loss.CRASH)
    assert ingress.sent["b"] == []
    ingress.hear("b", now=3)
    assert ingress.given("b") == ["suspect"]


def fill(ingress, length=3):
    """Each replica has four slots, and takes two requests more."""
    for number in range(12):
        ingress.submit(f"early-{number}", now=1, length=length)


@pytest.mark.parametrize("has_crashed", [False, True])
def test_silence_counts_as_a_crash_only_if_the_replicas_record_says_so(tiny_model, has_crashed):
    ingress = Ingress(tiny_model).with_one_replica()
    ingress.submit("r")
    record = ingress.replicas.records["a"]
    if has_crashed:
        failed = replace(record, state=State.FAILED, endpoint=None, last_crash=record.endpoint)
        ingress.replicas.update_records([failed], 1)
    for now in range(2, 3 + int(ingress.replicas.timeout)):
        ingress.dispatcher.tick(now)
    assert not ingress.replicas.connected
    assert ingress.dispatcher.requests["r"].group.crashes == has_crashed


def test_waiting_requests_go_by_priority_and_count_for_the_autoscaler(ingress):
    fill(ingress)
    for name, priority in [("first", 2), ("second", 2), ("urgent", 1)]:
        ingress.submit(name, now=1, priority=priority)
    ingress.dispatcher.tick(now=1)
    assert ingress.sent["a"].pop() == Demand(requests=2, tokens=4)
    for request_id in ingress.given("a")[:3]:
        ingress.generate("a", request_id, [7], now=2, finished=True)
    assert ingress.given("a")[6:] == ["urgent", "first", "second"]


@pytest.mark.parametrize(("others", "goes_first"), [(200, True), (50, False)])
def test_a_replica_takes_the_waiting_prompt_that_it_has_cached_if_less_is_left_of_it(
    ingress, others, goes_first
):
    ingress.submit("turn 1", now=1, length=1000, keys=range(62))
    fill(ingress, others)
    for name in "ab":
        for request_id in ingress.given(name):
            ingress.generate(name, request_id, [7], now=1)
    ingress.submit("late", now=1, length=others)
    ingress.submit("turn 2", now=1, length=1100, keys=range(68))
    ingress.generate("a", "turn 1", [7], now=2, finished=True)
    assert (ingress.given("a")[-1] == "turn 2") == goes_first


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


def test_an_old_front_end_stops_counting_the_replicas_that_a_new_one_shares(ingress):
    old, retired = ingress.replicas.revisions.lead, []
    fronts = {old: SimpleNamespace(retire=retired.append), replace(old, number=2): ingress}
    for _ in range(2):
        ingress.dispatcher.follow_listing(Listing(target=2), fronts, now=2)
    assert retired == [each.engine_index for each in ingress.replicas.connected.values()] != []
