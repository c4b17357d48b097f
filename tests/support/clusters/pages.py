"""Steers requests to a replica, and tells where their pages came from."""

import contextlib
import itertools

import numpy as np

from podline.workers.protocol.replica_messages import ResetCache
from support.clusters.client import DEFAULTS, eventually
from support.models import random_prompt, reference_logprobs

SEEDS = itertools.count(40_000)
TIERS = ("host", "dir", "peer")


def fresh_prompt(length):
    return random_prompt(next(SEEDS), length)


def engine_of(cluster, name):
    return cluster.supervisors[name]._link_server.engine


@contextlib.contextmanager
def only_on(cluster, name, peers_lend=False):
    """The ingress takes the other replicas of its pool for full, or doesn't see them at all."""
    replicas = cluster.model.replicas
    eventually(lambda: name in replicas.connected and replicas.connected[name].is_ready)
    role = replicas.connected[name].record.role
    others = [each for each in replicas.ready(role) if each.record.id != name]

    def shut_out(places):
        for other in others:
            other.reserved += places
            other.has_left = places > 0 and not peers_lend
            replicas.review(other)
        replicas._ready.clear()

    shut_out(1000)
    try:
        yield
    finally:
        shut_out(-1000)


def settle(cluster):
    """Until all pages are in their tiers, and the ingress has heard of it."""
    engines = [each._link_server.engine for each in cluster.supervisors.values() if each._link_server]
    offloaders = [each for engine in engines for each in engine.scheduler.tiers.offloaders]
    eventually(lambda: not any(each.has_work or each.stores for each in offloaders))
    cluster.await_statuses()


def empty_the_devices(cluster, name, host_memory_too=False):
    engine, handle = engine_of(cluster, name), cluster.model.replicas.connected[name]
    (client, *_), reset = engine.scheduler._reports.clients, next(SEEDS)
    engine.receive(client, ResetCache(reset, running_too=False, tiers_too=host_memory_too))
    eventually(lambda: reset in handle.cache_resets)
    assert handle.cache_resets.pop(reset)


def push_off_the_devices(cluster, prompts=3, length=250):
    for _ in range(prompts):
        cluster.tokens(fresh_prompt(length), max_tokens=1)


def counts(cluster):
    cluster.await_statuses()
    found = {tier: cluster.metric("podline:kv_tier_hit_tokens_total", tier=tier) for tier in TIERS}
    return found | {"failures": cluster.metric("podline:kv_load_failures_total")}


def ask(cluster, prompt, reference=None, tolerance=2e-3, **options):
    """The answer, and the counts that it has changed. Its logprobs are checked against a checkpoint's."""
    before = counts(cluster)
    response = cluster.post("/v1/completions", prompt=prompt, logprobs=0, **DEFAULTS | options)
    assert response.ok, response.text
    choice = response.json()["choices"][0]
    if reference:
        output = choice["token_ids"]
        expected = reference_logprobs(reference, prompt + output[:-1])[len(prompt) - 1 :]
        got = choice["logprobs"]["token_logprobs"]
        np.testing.assert_allclose(got, expected[range(len(output)), output], atol=tolerance)
    return choice, {
        name: count - before[name] for name, count in counts(cluster).items() if count != before[name]
    }


def check_the_tiers_give_the_same_answer(cluster, prompt):
    """For a lone replica with host memory and a folder. Returns the answer."""
    cold, hits = ask(cluster, prompt)
    assert hits == {}
    for tier in "host", "dir":
        settle(cluster)
        empty_the_devices(cluster, "both-0", host_memory_too=tier == "dir")
        cluster.await_statuses()
        warm, hits = ask(cluster, prompt)
        assert hits == {tier: (len(prompt) - 1) // 16 * 16} and warm["token_ids"] == cold["token_ids"]
        np.testing.assert_allclose(*(each["logprobs"]["token_logprobs"] for each in (warm, cold)), atol=1e-4)
    return cold
