"""Two replicas of two stages lose processes, and their clients lose nothing."""

import functools
import logging
import os
import signal
import time

import psutil
import pytest
import ray

from support.clusters.client import events, eventually, stage_pid, together
from support.clusters.local import frozen
from support.clusters.streams import held_in_mid_answer, run_streams
from support.models import assert_greedy, random_prompt


@pytest.fixture(scope="module")
def running(start_cluster):
    limits = {"max_num_seqs": 16, "num_gpu_blocks_override": 200, "max_queued_requests": 8}
    with start_cluster(replicas=2, pipeline_parallel_size=2, failure_timeout=5, **limits) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    eventually(lambda: len(running.replicas(state="ready")) == 2)
    yield running
    running.assert_clean()


@pytest.fixture(scope="module")
def undisturbed(running):
    return run_streams(running)


def holder_of(cluster):
    """The replica that the only request is on, once it is."""
    requests = cluster.model.dispatcher.requests
    replica = eventually(lambda: next((request.replica for request in list(requests.values())), None))
    return cluster.replicas(id=replica.record.id)[0]


def test_conversations_return_to_the_replica_that_has_them(cluster):
    histories = [random_prompt(900 + i, 96) for i in range(6)]
    before = cluster.metric("vllm:prefix_cache_hits_total")
    for order in (histories, histories[1:] + histories[:1]):
        for history in order:
            history += cluster.tokens(history, max_tokens=4)
    assert cluster.metric("vllm:prefix_cache_hits_total") - before == 6 * 96
    assert all(cluster.metric("vllm:prefix_cache_hits_total", engine=str(engine)) for engine in range(2))


def test_beyond_the_queue_the_answer_is_429(cluster, tiny_model):
    first, second = (stage_pid(replica, 0) for replica in cluster.replicas())
    with frozen(first), frozen(second):
        waiting = [cluster.abandon([4], n=20, temperature=1) for _ in range(2)]
        eventually(lambda: cluster.model.dispatcher.gate.sequences == 40)
        refused = cluster.post("/v1/completions", prompt=[4])
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert cluster.get("/health").ok
    for connection in waiting:
        with connection:
            assert b"200 OK" in connection.recv(100)
    assert cluster.metric("podline:requests_rejected_total") == 1


def test_a_client_that_reads_nothing_stalls_nobody(cluster, tiny_model):
    with cluster.abandon([4], stream=True, max_tokens=200, n=4, temperature=1, logprobs=20):
        assert_greedy(tiny_model, [5], cluster.tokens([5], max_tokens=100))
        eventually(lambda: not cluster.model.dispatcher.requests)


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.slow),
        (1, signal.SIGKILL),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.slow),
    ],
    ids=["first", "last", "frozen"],
)
def test_streams_survive_the_loss_of_a_stage(cluster, undisturbed, caplog, stage, number):
    victim = cluster.replicas()[0]
    processes = [psutil.Process(stage_pid(victim, index)) for index in range(2)]
    migrated = cluster.metric("podline:requests_migrated_total")
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    try:
        strike = functools.partial(processes[stage].send_signal, number)
        assert run_streams(cluster, strike, held=[victim["id"]]) == undisturbed
    finally:
        logger.removeHandler(caplog.handler)
    assert cluster.metric("podline:requests_migrated_total") > migrated
    assert cluster.get("/health").ok
    assert len({id(record) for record in caplog.records if "failed" in record.getMessage()}) == 1
    eventually(lambda: cluster.replicas(id=victim["id"], state="ready", epoch=victim["epoch"] + 1))
    eventually(lambda: not any(process.is_running() for process in processes))


@pytest.mark.slow  # The tests of tiers drain a replica too, and need no new one afterwards.
def test_a_draining_replica_hands_its_streams_on(cluster, undisturbed):
    leaving = cluster.replicas()[0]["id"]
    drain = functools.partial(cluster.supervisors[leaving].drain, 0)
    assert run_streams(cluster, drain, held=[leaving]) == undisturbed
    eventually(lambda: not cluster.replicas(id=leaving))
    cluster.add_replica("both")


def test_a_notice_for_a_stages_node_moves_its_replicas_streams(cluster, undisturbed, monkeypatch):
    """Both replicas are on Ray's only node, so only the first to ask is given the notice."""
    notices, epochs = [], sum(replica["epoch"] for replica in cluster.replicas())
    monkeypatch.setattr(
        ray._private.state.state, "get_draining_nodes", lambda: notices.pop() if notices else {}
    )
    notice = {ray.get_runtime_context().get_node_id(): 1000 * time.time()}
    migrated = cluster.metric("podline:requests_migrated_total")

    def give_notice():
        notices.append(notice)
        eventually(lambda: cluster.metric("podline:requests_migrated_total") > migrated)

    assert run_streams(cluster, give_notice, held=[each["id"] for each in cluster.replicas()]) == undisturbed
    eventually(lambda: sum(replica["epoch"] for replica in cluster.replicas()) == epochs + 1)
    assert any("Ray is draining its node" in record.last_failure for record in cluster.registry.read())


@pytest.mark.slow
def test_a_request_that_is_in_three_crashes_is_failed(cluster, tiny_model):
    """Its replica is killed whenever it has one, long before it can end."""
    crashes = cluster.metric("podline:replica_restarts_total", cause="crash")

    def crash_thrice():
        for _ in range(3):
            holder = holder_of(cluster)
            os.kill(stage_pid(holder, 0), signal.SIGKILL)
            eventually(lambda name=holder["id"]: name not in cluster.model.replicas.connected)

    ask = functools.partial(cluster.post, "/v1/completions", prompt=[4], max_tokens=500, ignore_eos=True)
    poison, _ = together([ask, crash_thrice])
    assert poison.status_code == 500 and "three replicas" in poison.text
    assert cluster.metric("podline:requests_poisonous_total") == 1
    assert cluster.metric("podline:replica_restarts_total", cause="crash") == crashes + 3

    # A request waits for the first replica that is rebuilt.
    assert_greedy(tiny_model, [5], cluster.tokens([5]))


@pytest.mark.slow
def test_with_no_replica_a_stream_ends_in_an_error_and_a_request_in_503(start_cluster):
    with start_cluster(recovery_timeout=1) as cluster:
        with held_in_mid_answer(cluster, "both-0"):
            next(stream := events(cluster.stream([4], max_tokens=500)))
            cluster.supervisors["both-0"].drain(0)
        assert list(stream)[-1]["error"]["code"] == 503
        assert cluster.post("/v1/completions", prompt=[4]).status_code == 503
        assert cluster.get("/health").status_code == 503
