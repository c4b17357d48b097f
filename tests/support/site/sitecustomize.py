"""Runs as each Python process of the tests starts, and makes its CPU devices as disorderly as a real pod's.

On a slice, neither a host's number in JAX nor its devices' positions in the mesh follow from its worker id.
`SHUFFLE_SEED` decides both, differently for each stage. The file that `PLANTED_FAULT` names may plant a fault
on one host, as in `{"kind": "dead link", "role": "both", "stage": 0, "worker": 1}`.

A file in the folder `BAD_CHIPS` spoils one device of a stage's host before its next step. It is named by that
host's pid, or `next` for the first host that takes its first step.
"""

import contextlib
import json
import os
import random
import sys


def whereabouts():
    """The role, stage and worker that some caller has in hand, or None outside a stage's host."""
    frame = sys._getframe()
    while frame := frame.f_back:
        values = list(frame.f_locals.values())
        hosts = [value for value in values if type(value).__name__ == "HostId"]
        specs = [value for value in values if type(value).__name__ in ("ReplicaSpec", "Blueprint")]
        if hosts and specs:
            return str(specs[0].role), *hosts[0]
    return None


def shuffled(items, role, stage):
    """Neighbouring stages never agree, whatever the seed."""
    items = list(items)
    random.Random(f"{os.environ['SHUFFLE_SEED']} {role} {stage // 2}").shuffle(items)
    return items[stage % 2 :] + items[: stage % 2]


def shuffle_devices(mesh_utils):
    create = mesh_utils.create_device_mesh

    def create_device_mesh(*arguments, **options):
        grid = create(*arguments, **options)
        if place := whereabouts():
            grid.flat = shuffled(grid.flat, *place[:2])
        return grid

    mesh_utils.create_device_mesh = create_device_mesh


def reverse_hosts(distributed):
    """Host 0 coordinates in JAX's numbering, which works only while all hosts have one address."""
    initialize = distributed.initialize

    def in_reverse(coordinator, hosts, host, **options):
        is_reversed = coordinator.startswith("127.") and (place := whereabouts()) and place[0] != "decode"
        initialize(coordinator, hosts, hosts - 1 - host if is_reversed else host, **options)

    distributed.initialize = in_reverse


def plant_fault(jax):
    with open(os.environ["PLANTED_FAULT"]) as file:
        fault = json.load(file)
    if whereabouts() != (fault.get("role"), fault.get("stage"), fault.get("worker")):
        return
    from jax.experimental.transfer import TransferServer

    offer = TransferServer.await_pull
    match fault["kind"]:
        case "another JAX":
            jax.__version__ = "0.0.1"
        case "dead link":
            TransferServer.await_pull = lambda *arguments, **options: None
        case "swapped shards":
            TransferServer.await_pull = lambda server, key, shards: offer(server, key, swapped(jax, shards))
        case "wrong kernel":
            from podline.kernels.attention import native

            # Only calls without RoPE, as the check of the kernel makes them.
            attend = native.rotate_and_attend
            native.rotate_and_attend = lambda projected, rotation, *rest, **options: attend(
                projected if rotation else projected * 1.01, rotation, *rest, **options
            )


def swapped(jax, tree):
    """Each shard's halves change places, as they would between two devices."""
    import numpy as np

    def swap(shard):
        return jax.device_put(np.roll(np.asarray(shard), shard.shape[-1] // 2, axis=-1), shard.sharding)

    return jax.tree.map(swap, tree)


def damage_a_shard(jax, stage, every=16):
    """The last device gets a dead lane: in each of its layers' matrices, every 16th number is 0."""
    import numpy as np

    def damaged(array):
        *shards, last = (shard.data for shard in array.addressable_shards)
        numbers = np.array(last)
        numbers.reshape(-1)[::every] = 0
        shards.append(jax.device_put(numbers, last.device))
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

    stage._replace([(array, damaged(array)) for array in stage._trunk.arrays if array.ndim > 1])


def plant_bad_chips(module):
    forward, folder, has_stepped = module.Stage.forward, os.environ["BAD_CHIPS"], set()

    def forward_on_a_bad_chip(stage, plan, bucket, inflow):
        if not bucket.rehearsal:
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(folder, str(os.getpid()) if stage in has_stepped else "next"))
                damage_a_shard(module.jax, stage)
            has_stepped.add(stage)
        return forward(stage, plan, bucket, inflow)

    module.Stage.forward = forward_on_a_bad_chip


if "SHUFFLE_SEED" in os.environ and any("default_worker" in word for word in sys.orig_argv):
    from wrapt import register_post_import_hook

    register_post_import_hook(shuffle_devices, "jax.experimental.mesh_utils")
    register_post_import_hook(reverse_hosts, "jax.distributed")
    if "PLANTED_FAULT" in os.environ:
        register_post_import_hook(plant_fault, "jax")

# Under `podline serve` a stage's host is a fork, and has the command line of its fork server.
if "BAD_CHIPS" in os.environ and any("default_worker" in w or "fork_server" in w for w in sys.orig_argv):
    from wrapt import register_post_import_hook

    register_post_import_hook(plant_bad_chips, "podline.runner.stage")
