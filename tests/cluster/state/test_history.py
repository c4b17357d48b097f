"""The history by itself, and then as ingresses that come and go share it through Ray's store."""

import asyncio
import time
import uuid

import pytest

from podline.cluster.ingress.history_sync import HistorySync
from podline.cluster.state.history import (
    FAILURES_KEPT,
    LONGEST_CAUSE,
    PAST_EPOCHS_KEPT,
    EpochCounts,
    Failure,
    History,
)
from podline.cluster.state.records import Report, State, SyncStatus
from podline.cluster.state.registry import Registry
from podline.workers.protocol.replica_messages import Loss
from support.clusters.made_up import View


def test_accounts_of_one_failure_become_one_and_the_replicas_own_wins():
    seen, seen_later = Failure("a", 0, 100, "closed its link"), Failure("a", 0, 110, "stopped reporting")
    own = Failure("a", 0, 101, "out of memory", is_own_account=True)
    assert History().with_failures([seen, seen_later], 60).failures == (seen,)
    for order in [seen, own, seen_later], [own, seen, own._replace(time=900)]:
        assert History().with_failures(order, 60).failures == (own,)
    # A link that was cut and mended must not hide a later death, nor one epoch the next.
    others = [seen._replace(time=900), seen._replace(epoch=1, time=102)]
    assert History().with_failures([seen, *others], 60).failures == (*others, seen)


def test_the_history_is_bounded_and_its_totals_stay_whole():
    history, veteran = History(), ("veteran/0", EpochCounts({"kv_transfers": 7}))
    for epoch in range(epochs := PAST_EPOCHS_KEPT + 100):
        history = history.with_tallies(
            [(f"a/{epoch}", EpochCounts({"kv_transfers": 1}, Loss.CRASH)), veteran]
        )
    assert (history.totals, history.losses) == ({"kv_transfers": epochs + 7}, {Loss.CRASH: epochs})
    assert len(history.counted) == PAST_EPOCHS_KEPT + 2

    failures = [Failure("a", epoch, epoch, "x" * 10_000) for epoch in range(100)]
    history = history.with_failures(failures, 60)
    assert [(each.epoch, len(each.cause)) for each in history.failures] == [
        (99 - age, LONGEST_CAUSE) for age in range(FAILURES_KEPT)
    ]
    assert history.with_failures(failures, 60) == history


def test_a_replacement_takes_the_engine_label_of_the_replica_that_it_replaces():
    history = History().with_engines({"a", "b"}, labels=2).with_engines({"a", "b", "c"}, labels=2)
    assert history.engines == ("a", "b", "c")
    assert history.with_engines({"a", "b", "c"}, labels=2) == history == history.with_engines((), labels=2)
    assert history.with_engines({"a", "c"}, labels=2).engines[:2] == ("a", "c")


class Ingress(View):
    def __init__(self, name, application, settings):
        super().__init__(settings)
        self.registry = Registry(application)
        self._sync = HistorySync(name, self.registry.history("m"), self.replicas, self.dispatcher)

    def save(self, **options):
        return asyncio.run(self._sync.save(**options))

    def scrape(self):
        history = self.save(with_counters=True)
        return history.totals["kv_transfers"], sum(history.losses.values())

    def wait(self, timeouts, beating=()):
        for _ in range(round(10 * timeouts)):
            self.now += self.replicas.timeout / 10
            for name in beating:
                self.publish(name, beat=self.records[name].beat + 1)
            self.read()

    def failures(self):
        self.save()
        return [(each["replica"], each["cause"]) for each in self.describe()["failures"]]


@pytest.fixture
def start(ray_cluster, tiny_settings):
    application = uuid.uuid4().hex
    return lambda name: Ingress(name, application, tiny_settings | {"replicas": 2})


def test_counters_neither_go_back_nor_count_twice_whichever_ingress_is_scraped(start):
    old, slow = start("old"), start("slow")
    old.serve("a", counters={"kv_transfers": 1000})
    slow.serve("a", counters={"kv_transfers": 990})
    assert [old.scrape(), slow.scrape()] == [(1000, 0), (1000, 0)]

    old.lose("a")
    old.publish("a", epoch=1)
    old.serve("a", counters={"kv_transfers": 10})
    old.save()
    (new := start("new")).publish("a", epoch=1)
    new.serve("a", counters={"kv_transfers": 10})
    slow.lose("a", Loss.SILENCE)
    assert [each.scrape() for each in (new, old, slow, new)] == 4 * [(1010, 1)]

    # A link is cut and made again, while the replica goes on counting.
    new.lose("a")
    new.serve("a", counters={"kv_transfers": 12})
    assert new.scrape()[0] == old.scrape()[0] == 1012


def test_a_replica_has_one_engine_label_at_every_ingress(start):
    first, second = start("first"), start("second")
    for ingress, order in (first, "ab"), (second, "ba"):
        for name in order:
            ingress.serve(name)
        ingress.save()
        assert {each["id"]: each["engine"] for each in ingress.describe()["replicas"]} == {"a": 0, "b": 1}


def test_failures_outlive_their_ingress_and_its_own_death_is_one(start):
    first = start("first")
    first.serve("a")
    first.serve("leaver")
    first.lose("a")
    first.lose("leaver", Loss.DRAIN)
    assert first.failures() == [("a", "closed its link")]

    second = start("second")
    reports = {second.replicas.name: Report(SyncStatus(0, False, frozenset(), False, {}))}
    second.publish("first", None, reports=reports, reported_at=time.time())
    second.publish("slow starter")
    second.wait(0.9, beating=["slow starter"])
    assert second.failures() == [("a", "closed its link")] and second.replicas.ingresses
    second.wait(0.3, beating=["slow starter"])
    second.publish("a", epoch=1, last_failure="out of memory", failed_at=time.time() - 1)
    assert second.failures() == [("first", "stopped reporting"), ("a", "out of memory")]

    second.save(own_fault="its loop has ended")
    third = start("third")
    third.publish("fourth", None, state=State.FAILED, detail="no such adapter")
    assert [name for name, _ in third.failures()] == ["fourth", "second", "first", "a"]
    assert third.failures() == first.failures()
    third.records["first"] = second.records["first"]
    third.read()
    assert not third.replicas.ingresses
    assert third.describe()["started_at"] == first.describe()["started_at"] > 0

    third.registry.clear()
    assert start("of another server").failures() == []


def test_a_store_that_gave_no_answers_makes_nobody_look_dead(start):
    ingress = start("first")
    ingress.publish("second", None, state=State.READY)
    for _ in range(20):
        ingress.now += ingress.replicas.timeout / 10
        ingress.dispatcher.tick(ingress.now)
    ingress.read()
    assert ingress.failures() == []
