"""What the placement tests do in the process of their cluster's driver."""

import contextlib
import os
import threading
import time

import ray

from podline.cluster.config.serve import Scale
from podline.cluster.ingress.placement import ingress_placement
from podline.cluster.replica.placement import reserve
from podline.cluster.tpu.slices import SliceType
from support.clusters.tpu_nodes import name_of, remove_node

DEADLINE = 60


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
    return name_of(ray.util.placement_group_table(group)["bundles_to_node_id"][bundle])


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


def lose_a_host_of_the_first_offer(spec):
    """Ray may offer either slice first, so the whole one is kept busy until the other has been offered."""
    busy = ray.util.placement_group([{SliceType.parse(spec.options.tpu).head_resource: 1}])
    ray.get(busy.ready(), timeout=DEADLINE)
    lost = {"a/0": "b", "b/0": "a"}[_node_of(busy)]
    remove_node(f"{lost}/2")

    def free_the_whole_slice():
        _wait_until(lambda: any(len(group["bundles"]) > 1 for group in _groups()))
        ray.util.remove_placement_group(busy)

    threading.Thread(target=free_the_whole_slice).start()
    return lost, nodes_of(spec)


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
