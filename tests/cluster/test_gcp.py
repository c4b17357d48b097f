"""A slice's life, with Ray's real provider and scheduler and Google's real client, against stand-ins."""

import copy
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import yaml
from google.auth.credentials import AnonymousCredentials
from googleapiclient import discovery
from ray.autoscaler._private import commands
from ray.autoscaler._private.autoscaler import NonTerminatedNodes
from ray.autoscaler._private.gcp import config, node_provider
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler
from ray.core.generated.common_pb2 import Bundle
from ray.core.generated.gcs_pb2 import PlacementGroupTableData

from podline.cluster import gcp
from podline.cluster.planner.emit import Purchase
from support.cloud.google_cloud import ZONE, IamApi, TpuApi, assert_google_takes, google_schemas, serving
from support.clusters.deploy import DEPLOY

CLUSTER = yaml.safe_load((DEPLOY / "pipeline/cluster.yaml").read_text())
SLICE = CLUSTER["available_node_types"]["v6e-16"]["node_config"]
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
def iam():
    return IamApi()


@pytest.fixture
def cluster(api, iam, monkeypatch):
    """The example's file, with all of Google's clients turned to the stand-ins."""

    def client(name, version, address):
        options = {"api_endpoint": f"http://{address}"}
        return discovery.build(name, version, credentials=AnonymousCredentials(), client_options=options)

    with serving(api) as tpus, serving(iam) as accounts:
        clients = [client(name, "v1", accounts) for name in ("cloudresourcemanager", "iam")]
        clients += [client("compute", "v1", tpus), client("tpu", "v2alpha1", tpus)]
        for module in (config, node_provider):
            monkeypatch.setattr(module, "construct_clients_from_provider_config", lambda _: clients)
        cluster = copy.deepcopy(CLUSTER) | {"cluster_name": "ours"}
        cluster["provider"] |= {"project_id": "project", "availability_zone": "zone"}
        cluster["auth"]["ssh_private_key"] = "unused"
        yield cluster


@pytest.fixture
def provider(cluster):
    return _get_node_provider(cluster["provider"], "ours", use_cache=False)


@pytest.fixture
def ray_down(cluster, provider, tmp_path, monkeypatch):
    """Ray's own, without its log-in to the head. `between` is called in each of its pauses."""

    def run(between=lambda: None):
        monkeypatch.setattr(commands, "_bootstrap_config", lambda config: config)
        monkeypatch.setattr(commands, "exec_cluster", lambda *_, **__: None)
        monkeypatch.setattr(commands, "_get_node_provider", lambda *_: provider)
        monkeypatch.setattr(commands, "time", SimpleNamespace(sleep=lambda _: between()))
        (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
        commands.teardown_cluster(str(file), True, False, None, False)

    return run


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
    provider.create_node(SLICE, LABELS, 5)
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


def test_ray_down_deletes_a_slice_in_every_state_and_a_stopped_head(api, ray_down):
    states = google_schemas("tpu v2alpha1")["Node"]["properties"]["state"]["enum"]
    for number, state in enumerate(states):
        api.add(named(number), LABELS, state)
    api.add(named(100), LABELS | {"ray-cluster-name": "ours-too"}, "REPAIRING")
    api.add("my-experiment", LABELS, "STOPPED")
    api.machines["ray-ours-head-00000000-compute"] = "TERMINATED"
    api.refusals = 3  # Each would end Ray's own deletions.
    ray_down()
    assert [name for name, node in api.nodes.items() if node["state"] != "DELETING"] == [
        named(100),
        "my-experiment",
    ]
    assert not api.machines


def test_ray_down_empties_the_queue(api, provider, ray_down):
    states = ["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE", "FAILED", "SUSPENDING", "SUSPENDED"]
    provider.create_node(SLICE | {"queuedResource": {}}, LABELS, len(states))
    for name, state in zip(names := list(api.queue), states, strict=True):
        api.advance(name, state)
    ray_down(between=lambda: names[1] in api.deleted or api.advance(names[1], "ACTIVE"))
    assert sorted(api.deleted) == sorted(names) and not api.nodes


def test_ray_down_names_what_it_can_not_delete(api, ray_down, later):
    api.add(named(0), LABELS, "REPAIRING")
    api.refusals = 100
    with pytest.raises(RuntimeError, match=f"Could not delete .*{named(0)}.*unable to queue"):
        ray_down(between=lambda: later(400 * (100 - api.refusals)))


def test_a_queued_slice_is_bought_once_and_set_up_when_it_has_come(api, provider, caplog):
    caplog.set_level("WARNING", gcp.logger.name)  # Another test's `ray.init` may have raised it.
    provider.create_node(SLICE | {"queuedResource": None}, LABELS, 4)
    first, second, third, _ = api.queue
    api.advance(first, "PROVISIONING")
    assert to_buy(provider, 4) == 0 and NonTerminatedNodes(provider).worker_ids == []
    api.advance(first, "ACTIVE")
    assert to_buy(provider, 4) == 0 and NonTerminatedNodes(provider).worker_ids == [f"{ZONE}/nodes/{first}"]

    api.advance(second, "SUSPENDED")
    api.advance(third, "FAILED", failedData={"error": {"message": "No such reservation."}})
    assert [to_buy(provider, 4) for _ in range(2)] == [2, 2]
    assert sorted(api.deleted) == sorted([second, third]) and "No such reservation." in caplog.text
    provider.terminate_nodes([f"{ZONE}/nodes/{first}"])  # as when it is idle
    assert api.queue[first]["state"]["state"] == "DELETING"


RESERVED = {"guaranteed": {"reserved": True}, "reservationName": f"{ZONE}/reservations/mine"}
FLEX_START = {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "604800s"}}


@pytest.mark.parametrize(
    ("capacity", "asked"),
    [
        (Purchase(spot=True), {"spot": True}),
        (Purchase(reservation="mine"), {"reserved": True, "reservationName": "mine"}),
        (Purchase(queued=True), {}),
        (Purchase(queued=True, spot=True), {"spot": {}}),
        (Purchase(queued=True, reservation="mine"), RESERVED),
        (Purchase(flex_start=True), FLEX_START),
    ],
)
def test_google_is_asked_for_the_capacity_that_was_planned(api, provider, capacity, asked):
    provider.create_node(SLICE | capacity.node_config(), LABELS, 1)
    if capacity.queued or capacity.flex_start:
        [queued] = api.queue.values()
        assert_google_takes(queued, "tpu v2alpha1", {"$ref": "QueuedResource"})
        assert {key: queued[key] for key in queued.keys() - {"name", "state", "tpu"}} == asked
    else:
        [node] = api.nodes.values()
        assert_google_takes(node, "tpu v2alpha1", {"$ref": "Node"})
        assert node["schedulingConfig"] == asked


def in_minutes(minutes):
    return datetime.fromtimestamp(time.time() + 60 * minutes, UTC).isoformat().replace("+00:00", "123Z")


@pytest.mark.parametrize(
    ("field", "key"),
    [("upcomingMaintenance", "windowStartTime"), ("schedulingConfig", "terminationTimestamp")],
)
def test_a_slice_is_replaced_before_its_end_and_deleted_after(api, provider, later, field, key):
    def add(number, made, ends):
        api.add(named(number), LABELS, createTime=in_minutes(made), **{field: {key: in_minutes(ends)}})

    add(0, -600, 40)
    assert to_buy(provider, 1) == 0
    add(0, -600, 25)
    assert to_buy(provider, 1) == 1
    add(1, -1, 25)  # The replacement has the same window.
    later(700)
    assert to_buy(provider, 1) == 0 and api.deleted == []
    add(0, -600, 4)
    listed(provider)
    later(1400)
    assert listed(provider) == [named(1)] and api.deleted == [named(0)]


def test_workers_get_an_account_that_can_use_buckets_and_little_else(api, iam, cluster, provider):
    own = {"email": "own@project.iam.gserviceaccount.com"}
    node_types = cluster["available_node_types"]
    node_types["own"] = {"node_config": SLICE | {"serviceAccount": own}}
    node_types["cpu"] = copy.deepcopy(node_types["head"])
    for _ in range(2):  # The second `ray up` finds the account.
        nodes = {
            name: node_type["node_config"]
            for name, node_type in gcp.NodeProvider.bootstrap_config(cluster)["available_node_types"].items()
        }
    provider.create_node(nodes["v6e-16"], LABELS, 2)
    [email] = {node["serviceAccount"]["email"] for node in api.nodes.values()}
    assert iam.roles_of(email) == {
        "roles/storage.objectUser",
        "roles/logging.logWriter",
        "roles/monitoring.metricWriter",
    }
    assert nodes["cpu"]["serviceAccounts"][0]["email"] == email
    assert nodes["own"]["serviceAccount"] == own and "serviceAccounts" not in nodes["head"]
    assert_google_takes(nodes["v6e-16"], "tpu v2alpha1", {"$ref": "Node"})
    assert_google_takes(nodes["cpu"], "compute v1", {"$ref": "Instance"})
