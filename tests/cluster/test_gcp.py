"""Spot slices, with Ray's real provider and scheduler and Google's real client, against stand-ins."""

import time

import pytest
import yaml
from google.auth.credentials import AnonymousCredentials
from googleapiclient import discovery
from ray.autoscaler._private.gcp import node_provider
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler
from ray.core.generated.common_pb2 import Bundle
from ray.core.generated.gcs_pb2 import PlacementGroupTableData

from podline.cluster import gcp
from podline.workers.host import preemption
from support.cloud.google_cloud import TpuApi, metadata, serving
from support.clusters.deploy import DEPLOY

CLUSTER = yaml.safe_load((DEPLOY / "pipeline/cluster.yaml").read_text())
LABELS = {
    "ray-cluster-name": "ours",
    "ray-node-name": "ray-ours-worker",
    "ray-node-type": "worker",
    "ray-user-node-type": "v6e-16",
    "ray-node-status": "up-to-date",
}


def named(number):
    return f"ray-ours-worker-{number:08x}-tpu"


@pytest.fixture
def api():
    return TpuApi()


@pytest.fixture
def provider(api, monkeypatch):
    with serving(api) as address:
        options = {
            "credentials": AnonymousCredentials(),
            "client_options": {"api_endpoint": f"http://{address}"},
        }
        clients = [discovery.build(*each, **options) for each in (("compute", "v1"), ("tpu", "v2alpha1"))]
        monkeypatch.setattr(
            node_provider, "construct_clients_from_provider_config", lambda _: [0, 0, *clients]
        )
        settings = CLUSTER["provider"] | {"project_id": "project", "availability_zone": "zone"}
        yield _get_node_provider(settings, "ours", use_cache=False)


@pytest.fixture
def later(monkeypatch):
    now = time.monotonic
    return lambda seconds: monkeypatch.setattr(gcp.time, "monotonic", lambda: now() + seconds)


def listed(provider):
    return [name.rpartition("/")[2] for name in provider.non_terminated_nodes({})]


def to_buy(provider, slices):
    """By the autoscaler, while a replica's claim on this many waits."""
    node_types = provider.fillout_available_node_types_resources(CLUSTER)["available_node_types"]
    node_types["v6e-16"] |= {"min_workers": 0, "max_workers": 50}
    node_types["head"] |= {"max_workers": 0}
    claim = PlacementGroupTableData(bundles=[Bundle(unit_resources={"TPU-v6e-16-head": 1})] * slices)
    scheduler = ResourceDemandScheduler(provider, node_types, 50, "head", upscaling_speed=10)
    nodes, none = provider.non_terminated_nodes({}), NodeAvailabilitySummary({})
    return scheduler.get_nodes_to_launch(nodes, {}, [], {}, [claim], {}, [], none)[0].get("v6e-16", 0)


def test_a_preempted_slice_is_deleted_and_exactly_one_replaces_it(api, provider):
    assert to_buy(provider, 5) == 5
    provider.create_node(CLUSTER["available_node_types"]["v6e-16"]["node_config"], LABELS, 5)
    assert to_buy(provider, 5) == 0  # They are still being made, and fill two pages of the list.
    lost = list(api.nodes)[-1]
    api.nodes[lost]["state"], api.refusals = "PREEMPTED", 1
    assert [to_buy(provider, 5) for _ in range(3)] == [1, 1, 1]
    assert api.deleted == [lost]


def test_nothing_else_is_ever_deleted(api, provider, later):
    api.add(named(0), LABELS | {"ray-cluster-name": "ours-too"}, "PREEMPTED")
    api.add(named(1), {}, "PREEMPTED")
    api.add(named(2), LABELS | {"ray-node-type": "head"}, "PREEMPTED")
    api.add("my-experiment", LABELS, "PREEMPTED")
    for number, state in enumerate(["STOPPED", "HIDDEN", "CREATING", "RESTARTING", "READY"], 3):
        api.add(named(number), LABELS, state, health="TIMEOUT")
    listed(provider)
    later(1e6)
    assert listed(provider) == [named(5), named(6), named(7)]
    assert api.deleted == []


def test_a_broken_slice_has_ten_minutes_to_recover(api, provider, later, ray_cluster):
    here, gone = "127.0.0.1", "192.0.2.1"
    api.add(named(0), LABELS, hosts=[here])
    api.add(named(1), LABELS | {"ray-node-status": "setting-up"}, hosts=[gone])
    api.add(named(2), LABELS, "REPAIRING", hosts=[here])
    api.add(named(3), LABELS, "REPAIRING")
    api.add(named(4), LABELS, hosts=[here], health="UNHEALTHY_MAINTENANCE")
    api.add(named(5), LABELS, hosts=[here, gone])
    listed(provider)
    later(590)
    api.nodes[named(2)]["state"] = "READY"
    assert len(listed(provider)) == 5 and api.deleted == []
    later(610)
    assert listed(provider) == [named(0), named(1), named(2)]
    assert sorted(api.deleted) == [named(3), named(4), named(5)]


def test_a_notice_is_heeded_though_the_service_and_ray_each_fail_once(monkeypatch):
    answers, drains = iter([False, "away", False, True]), []

    def answer(request):
        value = next(answers)
        return (503, "") if value == "away" else metadata(lambda: value)(request)

    def drain(reason, deadline):
        drains.append(deadline - time.time())
        if len(drains) == 1:
            raise RuntimeError("Ray is busy")

    monkeypatch.setattr(preemption, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(preemption, "_RETRY_SECONDS", 0.01)
    with serving(answer) as address:
        monkeypatch.setenv("GCE_METADATA_HOST", address)
        preemption.await_notice("preempted", drain)
    assert len(drains) == 2 and drains[1] < drains[0] <= 30
