"""Replicas on a bad chip, which support/site/sitecustomize.py plants, beside healthy ones."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podline.cluster.replica.supervisor import Faulty
from podline.cluster.state.records import TAKEN_OUT, State
from podline.cluster.training import update_weights
from podline.workers.config.replica_spec import Role
from support.clusters.client import PATIENCE, eventually, stage_pid
from support.models import random_prompt

PROMPT = random_prompt(0, 20)


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with start_cluster(replicas=3, tensor_parallel_size=2, probe_interval=1, admin_key="admin") as cluster:
        eventually(lambda: len(cluster.replicas(state="ready")) == 3)
        yield cluster


def record_of(cluster, name):
    return next(record for record in cluster.registry.read() if record.id == name)


def await_probes(cluster, count=2):
    before = {each["id"]: each["probes"] for each in cluster.replicas(state="ready")}
    eventually(lambda: all(record_of(cluster, name).probes >= n + count for name, n in before.items()))


def test_probes_show_in_no_figure(cluster):
    await_probes(cluster)
    for series in "prompt_tokens", "generation_tokens", "prefix_cache_queries":
        assert cluster.metric(f"vllm:{series}_total") == 0
    assert not any(each.status.has_served for each in cluster.supervisors.values())
    assert [record.load for record in cluster.registry.read() if record.role] == [0, 0, 0]
    cluster.assert_clean()


def test_one_of_three_whose_shard_goes_wrong_is_taken_out_and_no_request_fails(cluster, bad_chips):
    expected, victim, stop = cluster.tokens(PROMPT), cluster.replicas()[0], threading.Event()

    def keep_asking():
        while not stop.is_set():
            assert len(cluster.tokens(PROMPT, max_tokens=100)) == 100

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking) for _ in range(6)]
        try:
            (bad_chips / str(stage_pid(victim, 0))).touch()
            eventually(lambda: cluster.replicas(id=victim["id"], state="failed", epoch=1), 60)
        finally:
            stop.set()
    for client in clients:
        client.result()
    record = record_of(cluster, victim["id"])
    assert record.is_faulty and record.detail.startswith(f"{TAKEN_OUT} its numbers have drifted")
    eventually(lambda: cluster.metric("podline:replica_restarts_total", cause="probe") == 1)
    eventually(
        lambda: [each["cause"] for each in cluster.get("/cluster").json()["failures"]] == [record.detail]
    )
    eventually(lambda: record_of(cluster, victim["id"]).beat > record.beat + 1)
    assert not record_of(cluster, victim["id"]).fault
    assert len(cluster.replicas(state="ready", epoch=0)) == 2 and cluster.tokens(PROMPT) == expected
    cluster.assert_clean()


def test_a_replica_that_starts_on_a_bad_chip_never_gets_ready(cluster, bad_chips):
    (bad_chips / "next").touch()
    name = cluster.add_replica(Role.BOTH)
    with pytest.raises(Faulty, match="its numbers differ from those of both-"):
        cluster.supervisors[name].first_start.result(PATIENCE)
    record = record_of(cluster, name)
    assert (record.state, record.is_faulty, record.slots) == (State.FAILED, True, 0)
    assert cluster.supervisors[name].fault is None


def test_updated_weights_that_give_no_numbers_take_no_replica_out(cluster, tiny_model, tmp_path):
    expected, serving = cluster.tokens(PROMPT), [each["id"] for each in cluster.replicas(state="ready")]
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    # Weights that aren't finite are refused as they load, and these overflow only as they run.
    tensors["model.norm.weight"] = np.full_like(tensors["model.norm.weight"], 3e38)
    save_file(tensors, broken / "model.safetensors")
    for version, checkpoint in enumerate([broken, tiny_model], 1):
        assert update_weights(cluster.url, checkpoint, admin_key="admin") == version
        for name in serving:
            eventually(lambda n=name, v=version: record_of(cluster, n).vote.weights_version == v)
            assert bool(record_of(cluster, name).vote.numbers) == (checkpoint == tiny_model)
    assert [each["id"] for each in cluster.replicas(state="ready", epoch=0)] == serving
    assert cluster.tokens(PROMPT) == expected
