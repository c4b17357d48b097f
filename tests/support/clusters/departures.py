"""Runs in the driver of a Ray cluster of several nodes: replicas are made to leave under running streams."""

import time

import ray
from ray import serve
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from podline.cluster.application import build_app
from podline.workers.host.address import free_port
from support.clusters.client import Client, eventually, stage_pid
from support.clusters.streams import run_streams


def deploy(settings):
    port = free_port()
    serve.start(http_options={"port": port}, proxy_location="HeadOnly")
    serve.run(build_app(settings))
    client = Client(f"http://127.0.0.1:{port}")
    eventually(lambda: client.get("/health").ok)
    streams = run_streams(client)
    choices = sum(len(said) for said, _ in streams)
    eventually(lambda: client.metric("vllm:request_success_total") == choices)  # From every ingress.
    return client, streams


def drain_the_stages_node(client):
    before = client.replicas()[0]
    actors = ray._private.state.actors().values()
    (node_id,) = (actor["Address"]["NodeID"] for actor in actors if actor["Pid"] == stage_pid(before, 0))

    def give_notice():
        gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
        assert gcs.drain_node(
            node_id, DRAIN_NODE_REASON_PREEMPTION, "preempted", int(time.time() + 300) * 1000
        )[0]

    streams = run_streams(client, give_notice)
    eventually(lambda: [r for r in client.replicas(state="ready") if stage_pid(r, 0) != stage_pid(before, 0)])
    return streams


def update(client, settings):
    before = client.replicas()[0]["id"]
    target = serve.RunTarget(build_app(settings))
    streams = run_streams(client, lambda: serve.run_many([target], wait_for_applications_running=False))
    eventually(
        lambda: client.get("/health").ok and [r for r in client.replicas(state="ready") if r["id"] != before]
    )
    return streams
