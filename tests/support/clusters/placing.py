"""What the placement tests do in the process of their cluster's driver."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from podline.cluster.config.placement import ingress_placement
from podline.cluster.config.serve import Scale
from podline.cluster.replica.placement import nodes_under, reserve
from support.clusters.tpu_nodes import add_slice, name_of

DEADLINE = 60
_Resident = ray.remote(num_cpus=1)(type("Resident", (), {}))
_residents = []


def _wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def groups_still_held():
    _wait_until(lambda: not _groups())
    return _groups()


def _node_of(group, bundle=0):
    node_id = ray.util.placement_group_table(group)["bundles_to_node_id"][bundle]
    _wait_until(lambda: name_of(node_id))  # Ray may have used a node before `add_node` has returned.
    return name_of(node_id)


def nodes_of(spec):
    with reserve(spec) as placements:
        places = (placements[host].ray_options["scheduling_strategy"] for host in spec.hosts)
        return [_node_of(place.placement_group, place.placement_group_bundle_index) for place in places]


def placed_environments_of(spec):
    with reserve(spec) as placements:
        return [placements[host].environment for host in spec.hosts]


def environments_of(*replicas):
    """What an actor in each placement sees, while all of them are there at once."""

    @ray.remote(num_cpus=0)
    class Probe:
        def environment(self, given):
            return dict(os.environ) | given

    with contextlib.ExitStack() as held:
        placements = [
            placement for spec in replicas for placement in held.enter_context(reserve(spec)).values()
        ]
        probes = [Probe.options(**placement.ray_options).remote() for placement in placements]
        asked = [
            probe.environment.remote(placement.environment)
            for probe, placement in zip(probes, placements, strict=True)
        ]
        return ray.get(asked, timeout=DEADLINE)


def fail_within(spec, failure):
    with reserve(spec):
        raise failure


def groups_held_until_killed(spec):
    @ray.remote(num_cpus=0, lifetime="detached")  # as Serve's replicas are
    class Replica:
        def hold(self):
            self.reservation = reserve(spec)
            self.reservation.__enter__()

    replica = Replica.remote()
    ray.get(replica.hold.remote(), timeout=DEADLINE)
    held = len(_groups())
    ray.kill(replica)
    return held


def demand_while_a_slice_starts(spec, name):
    """The bundles that wait as the hosts of a further slice join one by one, and the nodes then given."""
    demands = []

    def note_demand():
        time.sleep(1.5)  # for a few polls
        waiting = (group["bundles"].values() for group in _groups() if group["state"] != "CREATED")
        demands.append([bundle for bundles in waiting for bundle in bundles])

    with ThreadPoolExecutor(1) as thread:
        nodes = thread.submit(nodes_of, spec)
        for workers in [0], [1, 2, 3]:
            note_demand()
            add_slice(name, spec.options.tpu, workers)
        return demands, nodes.result(DEADLINE)


def free_slices_while_waiting(spec):
    """How many of them the autoscaler takes to be free, at the least, while a reservation waits in vain."""
    counts = []
    head = f"TPU-{spec.options.tpu}-head"
    # Ray learns late that an earlier reservation is gone, and of each host by itself.
    _wait_until(lambda: ray.available_resources().get(head) == ray.cluster_resources()[head])
    _wait_until(lambda: ray.available_resources().get("TPU") == ray.cluster_resources()["TPU"])
    with ThreadPoolExecutor(1) as thread:
        nodes = thread.submit(nodes_of, spec)
        while not nodes.done():
            counts.append(ray.available_resources().get(head, 0))
            time.sleep(0.1)
    return min(counts), str(nodes.exception())


def drain(name):
    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    (node_id,) = (node["NodeID"] for node in ray.nodes() if node["Alive"] and name_of(node["NodeID"]) == name)
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    _residents.append(
        _Resident.options(scheduling_strategy=there).remote()
    )  # An idle node would leave at once.
    ray.get(_residents[-1].__ray_ready__.remote(), timeout=DEADLINE)
    assert gcs.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "preempted", 0)[0]
    _wait_until(lambda: node_id in ray._private.state.state.get_draining_nodes())


def nodes_of_ingresses(count):
    @ray.remote(num_cpus=0, scheduling_strategy="SPREAD", **ingress_placement(Scale(least=1, most=count)))
    class Ingress:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    seen = set()

    def has_spread():
        """Ray spreads as far as it knows of nodes, and it learns of a new one a moment late."""
        actors = [Ingress.remote() for _ in range(count)]
        seen.update(map(name_of, ray.get([actor.node.remote() for actor in actors], timeout=DEADLINE)))
        return len(seen) >= min(count, 2)

    _wait_until(has_spread)
    return seen


def wait_out_a_shortage(spec, name, kind):
    """What a reservation says while it lacks a slice, and the nodes that it gets when one has joined."""
    said = []

    def on_shortage(text):
        said.append(text)
        if len(said) == 4:
            add_slice(name, kind)

    with reserve(spec, on_shortage) as placements:
        return said, set(map(name_of, nodes_under(placements.values())))


def count_replicas():
    return sum(
        each["namespace"] == "podline/podline" for each in ray.util.list_named_actors(all_namespaces=True)
    )
