"""What the placement tests do in the process of their cluster's driver."""

import contextlib
import os
import threading
import time

import ray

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


def nodes_of(blueprint):
    with reserve(blueprint) as seats:
        places = (seats[host].ray_options["scheduling_strategy"] for host in blueprint.hosts)
        return [_node_of(place.placement_group, place.placement_group_bundle_index) for place in places]


def seat_environments_of(blueprint):
    with reserve(blueprint) as seats:
        return [seats[host].environment for host in blueprint.hosts]


def environments_of(*replicas):
    """What an actor in each seat sees, while all of them are there at once."""

    @ray.remote(num_cpus=0)
    class Probe:
        def environment(self, given):
            return dict(os.environ) | given

    with contextlib.ExitStack() as held:
        seats = [seat for blueprint in replicas for seat in held.enter_context(reserve(blueprint)).values()]
        probes = [Probe.options(**seat.ray_options).remote() for seat in seats]
        asked = [
            probe.environment.remote(seat.environment) for probe, seat in zip(probes, seats, strict=True)
        ]
        return ray.get(asked, timeout=DEADLINE)


def fail_within(blueprint, failure):
    with reserve(blueprint):
        raise failure


def groups_held_until_killed(blueprint):
    @ray.remote(num_cpus=0, lifetime="detached")  # as Serve's replicas are
    class Replica:
        def hold(self):
            self.reservation = reserve(blueprint)
            self.reservation.__enter__()

    replica = Replica.remote()
    ray.get(replica.hold.remote(), timeout=DEADLINE)
    held = len(_groups())
    ray.kill(replica)
    return held


def lose_a_host_of_the_first_offer(blueprint):
    """Ray may offer either slice first, so the whole one is kept busy until the other has been offered."""
    busy = ray.util.placement_group([{SliceType.parse(blueprint.options.tpu).head_resource: 1}])
    ray.get(busy.ready(), timeout=DEADLINE)
    lost = {"a/0": "b", "b/0": "a"}[_node_of(busy)]
    remove_node(f"{lost}/2")

    def free_the_whole_slice():
        _wait_until(lambda: any(len(group["bundles"]) > 1 for group in _groups()))
        ray.util.remove_placement_group(busy)

    threading.Thread(target=free_the_whole_slice).start()
    return lost, nodes_of(blueprint)
